package sanitizer

import (
	"errors"
	"os"
	"os/exec"
	"path"
	"syscall"
	"testing"

	"github.com/csbx/csbx/guest/internal/proc"
	"github.com/csbx/csbx/pkg/protocol"
	"github.com/csbx/csbx/test/unit"
)

func TestTheShownCorePatternTakesNoWrites(t *testing.T) {
	if os.Getuid() != 0 {
		t.Skip("it takes root to make a mount namespace")
	}
	// This root's /proc is a plain directory.
	dir := t.TempDir()
	unit.Check(t, errors.Join(os.MkdirAll(dir+path.Dir(corePattern), 0o755), os.WriteFile(dir+corePattern, []byte("|helper"), 0o644),
		os.Mkdir(dir+protocol.ConfinementDir, 0o755), WriteDefaults(dir+protocol.ConfinementDir)))
	holder := exec.Command("sh", "-ec", "mount --bind -o ro .csbx .csbx; echo; exec sleep 600")
	holder.Dir, holder.SysProcAttr = dir, &syscall.SysProcAttr{Unshareflags: syscall.CLONE_NEWNS}
	ready, err := holder.StdoutPipe()
	unit.Check(t, errors.Join(err, holder.Start()))
	defer func() { _, _ = holder.Process.Kill(), holder.Wait() }()
	_, err = ready.Read(make([]byte, 1))
	unit.Check(t, err)

	r, err := openRoot(holder.Process.Pid)
	unit.Check(t, err)
	defer r.close()
	inside := proc.Path(holder.Process.Pid, "cwd")
	unit.Check(t, r.dir.Close())
	r.dir, err = os.Open(inside)
	unit.Check(t, err)
	unit.Check(t, r.coverCorePattern())
	if got, _ := os.ReadFile(inside + corePattern); string(got) != "core\n" {
		t.Errorf("it reads %q", got)
	}
	if err := os.WriteFile(inside+corePattern, nil, 0); !errors.Is(err, syscall.EROFS) {
		t.Errorf("a write gives %v", err)
	}
}

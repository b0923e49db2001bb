package e2e

import (
	"encoding/json"
	"errors"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"testing"

	"golang.org/x/sys/unix"

	"github.com/csbx/csbx/pkg/container"
	"github.com/csbx/csbx/pkg/protocol"
	"github.com/csbx/csbx/test/internal/fixture"
)

// filler has this name because csbx clears the scratch folder of all that does
// not start with the host's boot id.
func filler(t *testing.T, dir string) string {
	return filepath.Join(dir, strings.TrimSpace(fixture.ReadFile(t, "/proc/sys/kernel/random/boot_id")))
}

// mountSmallDisk mounts a tmpfs on dir, and returns a function that fills it.
func mountSmallDisk(t *testing.T, dir, size string) (fill func()) {
	fixture.Mount(t, dir, "tmpfs", "size="+size)
	return func() {
		if err := os.WriteFile(filler(t, dir), make([]byte, 16<<20), 0o600); !errors.Is(err, unix.ENOSPC) {
			t.Fatal(err)
		}
	}
}

// expectFullDiskReport checks that the report has the status and names the disk.
func expectFullDiskReport(t *testing.T, b *fixture.Bundle, status int, disk string) (report container.Report) {
	t.Helper()
	text := b.Must("report", b.ID)
	fixture.Check(t, json.Unmarshal([]byte(text), &report))
	named := false
	for _, event := range report.Events {
		named = named || event.Kind == protocol.EventDiskFull && strings.Contains(event.Detail, disk)
	}
	if report.Usage == nil || report.ExitStatus != status || !named {
		t.Errorf("want status %d and the disk %s in %s", status, disk, text)
	}
	return report
}

func TestADataFolderThatFills(t *testing.T) {
	data := t.TempDir()
	// It has no room for a template either. The log and the console are on it too.
	fill := mountSmallDisk(t, data, "8m")
	b := fixture.Shell(t, "until test -e /w/end; do sleep 1; done; exit 5")
	volume, log := b.Volume("/w"), filepath.Join(data, "log")
	b.Env, b.Flags = []string{"CSBX_DATA_DIR=" + data}, []string{"--profile", "c-build", "--debug", "--log", log}
	running := b.Start()
	if text := fixture.ReadFile(t, log); !slices.ContainsFunc(strings.Split(text, "\n"), func(line string) bool {
		return strings.Contains(line, "level=warning") && strings.Contains(line, "from scratch") &&
			strings.Contains(line, data) && strings.Contains(line, "no space left on device")
	}) {
		t.Errorf("the log does not say why there is no template: %s", text)
	}
	fill()

	// These are more events than the journal's first block holds.
	b.Exec("for i in $(seq 60); do ln -s /bin/busybox /dev/shm/denied-$i; (exec -a unshare /dev/shm/denied-$i -U true); done")
	// The write that fails may be a later one, as on any disk with a cache.
	got := b.Exec("mkdir -p /tmp; while dd if=/dev/zero of=/tmp/f bs=1M count=16; do sync; done")
	if !strings.Contains(got.Stderr, "Input/output error") {
		t.Errorf("got %v", got)
	}
	fixture.WriteFile(t, volume+"/end", "", 0o644)
	if got := running.Wait(); got.Status != 5 {
		t.Errorf("got %v", got)
	}
	if report := expectFullDiskReport(t, b, 5, data); !report.Truncated {
		t.Errorf("the journal did not fill: it has %d events", len(report.Events))
	}
}

func TestAScratchDiskThatTheHostCannotWrite(t *testing.T) {
	scratch := filepath.Join(fixture.DataDir(), "scratch")
	fixture.Check(t, os.MkdirAll(scratch, 0o700))
	fill := mountSmallDisk(t, scratch, "1m")
	// What was lost must not read back as zeros.
	b := fixture.Shell(t, "yes | head -c 4000000 >/f; sync; while echo >/g; do sleep 1; done; cat /f >/dev/null")
	b.Flags = []string{"--profile", "c-build"}
	fill()
	expectRefusal(t, b.Run(), scratch, "No space left on device")

	fixture.Check(t, os.Remove(filler(t, scratch)))
	if got := b.Run(); got.Status != 1 || !strings.Contains(got.Stderr, "Input/output error") || !strings.Contains(got.Stderr, fixture.DataDir()) {
		t.Errorf("got %v", got)
	}
	expectFullDiskReport(t, b, 1, fixture.DataDir())
}

func TestOutputToAFullDiskLeavesTheStatus(t *testing.T) {
	b := fixture.Shell(t, "echo lost; exit 3")
	b.Save()
	full, err := os.OpenFile("/dev/full", os.O_WRONLY, 0)
	fixture.Check(t, err)
	defer full.Close()
	runc := *b
	runc.Program, runc.StateRoot = "runc", t.TempDir()
	for _, runtime := range []*fixture.Bundle{&runc, b} {
		var stderr strings.Builder
		run := runtime.Command("run", b.ID)
		run.Stdout, run.Stderr = full, &stderr
		if err := run.Run(); run.ProcessState.ExitCode() != 3 || runtime == b && !strings.Contains(stderr.String(), "(stdout)") {
			t.Errorf("%s: %v: %s", runtime.Program, err, &stderr)
		}
	}
	expectFullDiskReport(t, b, 3, "stdout")
}

const mappedWriter = `#include <fcntl.h>
#include <string.h>
#include <sys/mman.h>
#include <unistd.h>
int main(void) {
	int size = 2 << 20, fd = open("/w/mapped", O_RDWR | O_CREAT, 0644);
	if (ftruncate(fd, size)) return 1;
	memset(mmap(0, size, PROT_WRITE, MAP_SHARED, fd, 0), 1, size);
}`

func TestAMappedWriteToAFullVolume(t *testing.T) {
	const busError = 128 + int(unix.SIGBUS)
	b := fixture.New(t, fixture.GCC, "sh", "-c", "until test -e /end; do sleep 1; done")
	mountSmallDisk(t, b.Volume("/w"), "1m")
	fixture.WriteFile(t, b.Rootfs+"/writer.c", mappedWriter, 0o644)
	running := b.Start()
	if got := b.Exec("gcc writer.c && ./a.out"); got.Status != busError || !strings.Contains(got.Stderr, "full") {
		t.Errorf("got %v", got)
	}
	// The sandbox goes on, but its first process may have had pages among those lost.
	expect(t, b.Exec("rm /w/mapped"), fixture.Result{})
	fixture.WriteFile(t, b.Rootfs+"/end", "", 0o644)
	running.Wait()
	expectFullDiskReport(t, b, busError, "mapped file")
}

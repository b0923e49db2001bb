package e2e

import (
	"testing"

	"github.com/csbx/csbx/test/internal/fixture"
)

func TestALockInTheRootAndItsWaiterAreSaved(t *testing.T) {
	b := fixture.New(t, fixture.GCC, "sh", "-c", `exec 9>/tmp/lock; flock 9; flock /tmp/lock echo got it 9>&- &
		until grep -qs '^73 ' /proc/$!/syscall; do sleep 0.1; done; echo waiting
		until [ -e /tmp/go ]; do sleep 0.1; done; echo releasing; flock -u 9; wait`)
	b.Grant("CAP_SYS_PTRACE")
	saved := b.Start()
	saved.AwaitOutput("waiting")
	b.Must("checkpoint", b.ID)
	restored := b.Detach("restore", "--detach", b.ID)
	expect(t, b.Exec("flock -n /tmp/lock true"), fixture.Result{Status: 1})
	fixture.WriteFile(t, b.Rootfs+"/tmp/go", "", 0o644)
	expect(t, restored.Wait(), fixture.Result{Stdout: "releasing\ngot it\n"})
}

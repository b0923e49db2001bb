package container

import (
	"errors"
	"os"
	"os/exec"
	"syscall"
	"testing"
	"time"
)

func TestSignalsAreLentAndGivenBack(t *testing.T) {
	const variable = "CSBX_TEST_BORROWER"
	if os.Getenv(variable) == "" {
		borrower := exec.Command("/proc/self/exe", "-test.run=^"+t.Name()+"$")
		borrower.Env = append(os.Environ(), variable+"=1")
		output, err := borrower.CombinedOutput()
		if status, _ := borrower.ProcessState.Sys().(syscall.WaitStatus); status.Signal() != syscall.SIGTERM || string(output) != "lent" {
			t.Errorf("the program printed %q, and ended with %v", output, err)
		}
		return
	}
	p := &Process{cmd: exec.Command("sleep", "600"), io: IO{Foreground: true}.withDefaults()}
	check(t, errors.Join(p.cmd.Start(), p.announce(), syscall.Kill(os.Getpid(), syscall.SIGTERM)))
	if status, err := p.Wait(); status != 128+int(syscall.SIGTERM) || err != nil {
		t.Fatal(status, err)
	}
	print("lent")
	check(t, syscall.Kill(os.Getpid(), syscall.SIGTERM))
	time.Sleep(time.Minute) // The signal ends this.
}

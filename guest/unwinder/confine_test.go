// The race detector brings the C library, whose threads the filter does not allow.
//go:build !race

package main

import (
	"fmt"
	"os"
	"os/exec"
	"strings"
	"testing"

	"golang.org/x/sys/unix"

	"github.com/csbx/csbx/guest/internal/unwind"
)

func TestTheHelperCanOnlyUseWhatItWasGiven(t *testing.T) {
	const inChild = "CSBX_TEST_CONFINED"
	if os.Getenv(inChild) != "" {
		if err := run([]string{unwind.Copy}); err != nil {
			t.Fatal(err)
		}
		_, open := unix.Open("/", unix.O_RDONLY, 0)
		_, socket := unix.Socket(unix.AF_UNIX, unix.SOCK_DGRAM, 0)
		fmt.Println(open, socket, unix.Kill(os.Getpid(), 0), unix.Exec("/none", nil, nil))
		unix.Exit(0)
	}
	child := exec.Command(os.Args[0], "-test.run=^"+t.Name()+"$")
	child.Env, child.Stdin = []string{inChild + "=1"}, strings.NewReader("core\n")
	got, err := child.CombinedOutput()
	if want := "core\n" + fmt.Sprintln(unix.EPERM, unix.EPERM, unix.EPERM, unix.EPERM); err != nil || string(got) != want {
		t.Errorf("got %q, %v; want %q", got, err, want)
	}
}

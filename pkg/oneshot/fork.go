package oneshot

import (
	"context"
	"encoding/json"
	"fmt"
	"io"
	"math"
	"os"
	"strings"

	"golang.org/x/sys/unix"

	"github.com/csbx/csbx/pkg/container"
	"github.com/csbx/csbx/pkg/internal/hostbundle"
	"github.com/csbx/csbx/pkg/internal/report"
)

// execs tells whether the job's command runs beside a saved one.
func (j Job) execs() bool { return j.From != "" && len(j.Args) > 0 }

func (j Job) fork() hostbundle.Fork {
	return hostbundle.Fork{Command: j.Command, Profile: j.Options.Profile, Foreground: !j.Detach && !j.execs()}
}

func (j Job) startExec(ctx context.Context, clone *container.Container, options container.ExecOptions) (_ *container.Process, err error) {
	if options.Process, options.Limits, err = j.fork().Process(clone.Process(), j.bundle.Limits); err != nil {
		return nil, err
	}
	return clone.Exec(ctx, options)
}

func (j Job) execDetached(ctx context.Context, clone *container.Container) error {
	null, err := os.OpenFile(os.DevNull, os.O_RDWR, 0)
	if err != nil {
		return err
	}
	defer null.Close()
	_, err = j.startExec(ctx, clone, container.ExecOptions{IO: container.IO{Stdin: null, Stdout: null, Stderr: null}})
	return err
}

// exec runs the job's command, and returns its status and its result.
func (j Job) exec(ctx context.Context, clone *container.Container) (int, *report.Result, error) {
	fd, err := unix.MemfdCreate("result", unix.MFD_CLOEXEC)
	if err != nil {
		return 0, nil, os.NewSyscallError("memfd_create", err)
	}
	file := os.NewFile(uintptr(fd), "the command's result")
	defer file.Close()
	process, err := j.startExec(ctx, clone, container.ExecOptions{IO: container.IO{Foreground: true}, Report: file})
	if status := shellStatus(err); status != 0 {
		fmt.Fprintln(os.Stderr, "csbx:", err)
		return status, &report.Result{Outcome: report.Exited, Ending: &report.Ending{ExitStatus: status}}, nil
	} else if err != nil {
		return 0, nil, err
	}
	status, err := j.Await(process)
	var run report.Run
	if json.NewDecoder(io.NewSectionReader(file, 0, math.MaxInt64)).Decode(&run) != nil {
		run = report.LostRun("the command's process on the host was killed")
	}
	return status, &run.Result, err
}

// shellStatus is 127 for a command that was not found, 126 for one that cannot be run, and
// otherwise 0. Engines go by the same words, which no other failure of an exec has.
func shellStatus(failure error) int {
	has := func(words string) bool { return failure != nil && strings.Contains(failure.Error(), words) }
	switch {
	case has("executable file not found"), has("no such file or directory"):
		return 127
	case has("permission denied"), has("is a directory"):
		return 126
	}
	return 0
}

// end kills a clone's processes in the guest, and waits until it has sent the files to keep.
func end(ctx context.Context, clone *container.Container, saved *container.Process) error {
	if err := clone.KillInGuest(ctx); err != nil {
		return err
	}
	_, err := saved.Wait()
	return err
}

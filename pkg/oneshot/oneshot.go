// Package oneshot is the subcommand `do`: one command, in a container that has no
// image and ends with its caller. It serves csbx-runtime, and may change in any release.
package oneshot

import (
	"cmp"
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"os"
	"os/signal"
	"syscall"

	"github.com/csbx/csbx/pkg/container"
	"github.com/csbx/csbx/pkg/internal/report"
)

// enteredVariable hands the bundle from the program to its second execution.
const enteredVariable = "CSBX_ENTERED_BUNDLE"

// Job is what to run, and what to keep of it.
type Job struct {
	container.Command
	Options container.Options
	// ID is the container's. Without one it gets a random one.
	ID string
	// From, if set, is the directory of a checkpoint of `do`. The command then runs beside the
	// saved one, in a fork of that sandbox. Without Args, the job is the saved command.
	From string
	// Detach prints the id once the command runs, and leaves it with no stdio.
	Detach bool
	// KeepDir, if set, gets what the command made or changed in its working directory.
	KeepDir string
	// OpenReport returns the file for the result, or nil.
	OpenReport func() (*os.File, error)
	// Await waits for the command, and returns its status.
	Await func(*container.Process) (int, error)

	bundle container.CommandBundle
}

// Run returns the command's status, and what failed besides. On the way it executes
// the program again, with the same arguments, in the bundle's mount namespace.
func Run(ctx context.Context, job Job) (status int, err error) {
	entered := os.Getenv(enteredVariable)
	if entered == "" {
		return 0, job.enter()
	}
	bundle := &job.bundle
	if err := errors.Join(json.Unmarshal([]byte(entered), bundle), os.Unsetenv(enteredVariable)); err != nil {
		return 0, fmt.Errorf("%s: %w", enteredVariable, err)
	}
	job.ID, job.Options.Profile, job.Options.HostEgress = cmp.Or(job.ID, bundle.ID), bundle.Profile, true
	job.Options.AllowEgress = bundle.Egress
	return job.run(ctx)
}

func (j Job) enter() error {
	runtime, err := container.NewRuntime(j.Options)
	if err != nil {
		return err
	}
	var bundle *container.CommandBundle
	if j.Egress = j.Options.AllowEgress; j.From == "" {
		bundle, err = runtime.EnterCommandBundle(j.Command)
	} else {
		bundle, err = runtime.EnterForkBundle(j.fork(), j.From)
	}
	if err != nil {
		return err
	}
	if bundle.Withheld != "" {
		fmt.Fprintf(os.Stderr, "csbx-runtime: %s is not shared, so /work is empty; start in a project's directory, or use -v\n", bundle.Withheld)
	}
	entered, err := json.Marshal(bundle)
	if err != nil {
		return err
	}
	// Only this thread sees the bundle, and exec makes it the whole process.
	return os.NewSyscallError("exec", syscall.Exec("/proc/self/exe", os.Args, append([]string{enteredVariable + "=" + string(entered)}, os.Environ()...)))
}

func (j Job) run(ctx context.Context) (status int, err error) {
	runtime, runtimeErr := container.NewRuntime(j.Options)
	result, err := newResultFile(j.OpenReport)
	if err := cmp.Or(runtimeErr, err); err != nil {
		return 0, err
	}
	endWithCaller()
	untie, err := runtime.Tie(j.ID)
	if err != nil {
		return 0, err
	}
	defer untie()
	created, process, err := j.create(ctx, runtime)
	if err != nil {
		return 0, err
	}
	defer created.Close()
	if err := created.KeepRecipe(); err != nil {
		return 0, errors.Join(err, created.Delete(ctx))
	}
	if j.Detach {
		if err = created.Start(ctx); err == nil && j.execs() {
			err = j.execDetached(ctx, created)
		}
		if err != nil {
			return 0, errors.Join(err, created.Delete(ctx))
		}
		fmt.Println(j.ID)
		return 0, nil
	}
	var own *report.Result
	status, err = j.runCreated(ctx, created, func() (status int, err error) {
		if !j.execs() {
			return j.Await(process)
		}
		status, own, err = j.exec(ctx, created)
		return status, errors.Join(err, end(ctx, created, process))
	})
	// Before the deletion, which frees the id for another container's report.
	if reportErr := result.write(runtime, j.ID, own); reportErr != nil {
		err = errors.Join(err, fmt.Errorf("--report: %w", reportErr))
	}
	if deleteErr := created.Delete(ctx); deleteErr != nil {
		return 0, errors.Join(err, deleteErr)
	}
	return status, err
}

func (j Job) create(ctx context.Context, runtime *container.Runtime) (*container.Container, *container.Process, error) {
	options := container.CreateOptions{
		Bundle: j.bundle.Dir, Limits: j.bundle.Limits, Checkpoint: j.From, IO: container.IO{Foreground: true}, ShellStatus: !j.Detach,
	}
	if j.Detach || j.execs() {
		// A script that reads the id must see the end of the output.
		null, err := os.OpenFile(os.DevNull, os.O_RDWR, 0)
		if err != nil {
			return nil, nil, err
		}
		defer null.Close()
		options.IO = container.IO{Stdin: null, Stdout: null, Stderr: null}
	}
	// An interrupted creation is undone.
	ctx, stop := signal.NotifyContext(ctx, syscall.SIGINT, syscall.SIGTERM, syscall.SIGHUP)
	defer stop()
	return runtime.Create(ctx, j.ID, options)
}

func (j Job) runCreated(ctx context.Context, created *container.Container, await func() (int, error)) (status int, err error) {
	kept := func() error { return nil }
	if j.KeepDir != "" {
		if kept, err = j.keep(ctx, created); err != nil {
			return 0, err
		}
	}
	if err := created.Start(ctx); err != nil {
		return 0, err
	}
	if status, err = await(); err != nil {
		return 0, err
	}
	return status, kept()
}

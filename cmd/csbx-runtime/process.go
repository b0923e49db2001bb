package main

import (
	"errors"
	"fmt"
	"os"
	"os/signal"
	"syscall"

	"github.com/urfave/cli/v2"
	"golang.org/x/term"

	"github.com/csbx/csbx/pkg/container"
)

// processFlags are those of every verb that starts a process.
func processFlags(more ...cli.Flag) []cli.Flag {
	return append([]cli.Flag{
		&cli.StringFlag{Name: "console-socket", Usage: "send the terminal's master to the Unix socket at `PATH`"},
		&cli.StringFlag{Name: "pidfd-socket", Usage: "send a pidfd of its process on the host to the Unix socket at `PATH`"},
		&cli.StringFlag{Name: "pid-file", Usage: "write the pid of its process on the host to `FILE`"},
		&cli.IntFlag{Name: "preserve-fds", Usage: "accepted for compatibility with runc; any `N` but 0 is refused"},
	}, more...)
}

func processIO(c *cli.Context, foreground bool) (container.IO, error) {
	if c.Int("preserve-fds") > 0 || os.Getenv("LISTEN_FDS") != "" && os.Getenv("LISTEN_PID") == fmt.Sprint(os.Getpid()) {
		return container.IO{}, errors.New("descriptors of the host (--preserve-fds, socket activation) cannot be used in a VM; use stdio, a mount or a published port")
	}
	return container.IO{
		Foreground: foreground, ConsoleSocket: c.String("console-socket"),
		PIDFile: c.String("pid-file"), PidfdSocket: c.String("pidfd-socket"),
	}, nil
}

// await waits for a process in the foreground, and makes its status the program's.
func await(process *container.Process) error {
	status, err := awaitStatus(process)
	if err == nil && status != 0 {
		return exitStatus(status)
	}
	return err
}

func awaitStatus(process *container.Process) (int, error) {
	// The process has borrowed the other signals. One that comes too late for it
	// must not cost its status, or the clean-up.
	signal.Notify(make(chan os.Signal, 1))
	jobControl := make(chan os.Signal, 8)
	signal.Notify(jobControl, syscall.SIGTSTP, syscall.SIGTTIN, syscall.SIGTTOU, syscall.SIGCONT)
	go func() {
		for received := range jobControl {
			_ = process.Signal(received) // It may just have ended.
		}
	}()
	return process.Wait()
}

func isTerminal(f *os.File) bool { return term.IsTerminal(int(f.Fd())) }

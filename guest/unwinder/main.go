// The unwinder is the helper for processes that dump core. The kernel starts it to
// hand a core to the agent. The agent starts it, with no privilege, for all
// that needs the workload's own files to be parsed.
package main

import (
	"encoding/json"
	"errors"
	"fmt"
	"io"
	"os"
	"strings"

	"golang.org/x/sys/unix"

	"github.com/csbx/csbx/guest/internal/backtrace"
	"github.com/csbx/csbx/guest/internal/unwind"
)

func main() {
	if err := run(os.Args[1:]); err != nil {
		fmt.Fprintln(os.Stderr, err)
		os.Exit(1)
	}
}

func run(args []string) error {
	if len(args) == 0 {
		return errors.New("this program is for the kernel and the agent of a csbx guest")
	}
	if args[0] == unwind.HandOver {
		return handOver(strings.Join(args[1:], " "))
	}
	if err := confine(); err != nil {
		return fmt.Errorf("confine the helper: %w", err)
	}
	switch args[0] {
	case unwind.Locate:
		return locate()
	case unwind.Copy:
		_, err := io.Copy(struct{ io.Writer }{os.Stdout}, struct{ io.Reader }{os.Stdin})
		return err
	}
	return explain()
}

func handOver(message string) error {
	fd, err := unix.Socket(unix.AF_UNIX, unix.SOCK_DGRAM, 0)
	if err != nil {
		return err
	}
	return unix.Sendmsg(fd, []byte(message), unix.UnixRights(0), &unix.SockaddrUnix{Name: unwind.Socket}, 0)
}

func explain() error {
	var s unwind.Process
	if err := json.NewDecoder(os.Stdin).Decode(&s); err != nil {
		return err
	}
	var files []io.ReaderAt
	for i := range s.Modules {
		files = append(files, os.NewFile(uintptr(unwind.FirstModuleFD+i), "module"))
	}
	trace, err := backtrace.Explain(s, os.NewFile(unwind.MemoryFD, "memory"), files)
	if err != nil {
		return err
	}
	return json.NewEncoder(os.Stdout).Encode(trace)
}

func locate() error {
	var printed unwind.Printed
	if err := json.NewDecoder(os.Stdin).Decode(&printed); err != nil {
		return err
	}
	files := map[string]io.ReaderAt{}
	for i, module := range printed.Modules {
		files[module] = os.NewFile(uintptr(unwind.FirstPrintedFD+i), "module")
	}
	return json.NewEncoder(os.Stdout).Encode(backtrace.Locate(printed.Stack, files))
}

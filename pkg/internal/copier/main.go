package copier

import (
	"encoding/json"
	"fmt"
	"io"
	"os"

	"golang.org/x/sys/unix"

	"github.com/csbx/csbx/pkg/internal/allowlist"
	"github.com/csbx/csbx/pkg/internal/confine"
	"github.com/csbx/csbx/pkg/internal/steps"
	"github.com/csbx/csbx/pkg/protocol"
	"github.com/csbx/csbx/pkg/protocol/transfer"
)

// folderCalls open only folders and new files, so a file that is there can be
// replaced, but neither read nor written to. None sets a setuid or setgid bit.
var folderCalls = allowlist.List{
	Calls: "fchown fchownat fstatfs linkat mkdirat renameat statx symlinkat unlinkat utimensat",
	Limited: []allowlist.Call{
		// O_TMPFILE includes O_DIRECTORY.
		{Name: "openat", If: []allowlist.Bits{{Arg: 2, Set: unix.O_DIRECTORY}, {Arg: 3, Clear: privileged}}},
		{Name: "openat", If: []allowlist.Bits{{Arg: 2, Set: unix.O_CREAT | unix.O_EXCL, Clear: unix.O_PATH}, {Arg: 3, Clear: privileged}}},
		{Name: "fchmod", If: []allowlist.Bits{{Arg: 1, Clear: privileged}}},
	},
}

const privileged = unix.S_ISUID | unix.S_ISGID

// RunIfCopier does a step's work and exits, if a [Decoder] made this process.
func RunIfCopier() {
	if os.Args[0] != programName {
		return
	}
	var wanted order
	if len(os.Args) != 2 || json.Unmarshal([]byte(os.Args[1]), &wanted) != nil || os.Getpid() != 1 {
		fmt.Fprintln(os.Stderr, programName+" is started only by csbx-runtime")
		os.Exit(1)
	}
	descriptors, err := wanted.confine()
	if err == nil {
		err = protocol.Write(os.Stdout, wanted.carryOut(transfer.Stream{Reader: os.Stdin, Descriptors: descriptors}))
	}
	if err != nil {
		fmt.Fprint(os.Stderr, err)
		os.Exit(1)
	}
	os.Exit(0)
}

func (o order) carryOut(stream transfer.Stream) (got result) {
	var err error
	switch o.Step {
	case stepFirst:
		got.First, err = stream.First()
	case stepContent:
		err = stream.Content(os.NewFile(targetFD, "the copy"), o.Size)
	case stepFolder:
		got.LeftOut, err = stream.Rest(os.NewFile(targetFD, "the folder"), o.Job)
	case stepEnd:
		_, err = stream.Rest(nil, o.Job)
	case stepGuard:
		_, _ = io.Copy(io.Discard, stream)
		err = unix.Unlinkat(targetFD, o.Draft, 0)
	}
	got.Failure = *protocol.Answer(err)
	return got
}

// confine returns [transfer.Stream.Descriptors], for a step that makes files.
func (o order) confine() (descriptors *os.File, err error) {
	inherited, calls := targetFD+1, allowlist.List{}
	enterRoot, become := confine.EnterEmptyRoot, func() error { return confine.Become(o.User) }
	switch o.Step {
	case stepFirst, stepEnd:
		inherited = targetFD
	case stepFolder:
		// As a mount of its own, it has no way up to the rest of /proc.
		fd, err := unix.OpenTree(unix.AT_FDCWD, "/proc/self/fd", unix.OPEN_TREE_CLONE|unix.OPEN_TREE_CLOEXEC)
		if err != nil {
			return nil, os.NewSyscallError("open_tree", err)
		}
		descriptors, calls = os.NewFile(uintptr(fd), "descriptors"), folderCalls
	case stepGuard:
		calls.Calls = "unlinkat"
	}
	if o.Step == stepFolder || o.Step == stepGuard {
		enterRoot, become = func() error { return confine.EnterRoot(targetFD) }, o.becomeWriter
	}
	return descriptors, steps.InOrder(
		steps.To("close inherited descriptors", func() error { return confine.CloseInherited(inherited) }),
		steps.To("enter its root", enterRoot),
		steps.To("give up root", become),
		steps.To("load the seccomp filter", calls.Load))
}

func (o order) becomeWriter() error {
	if o.Override {
		return confine.BecomeWriter(o.User, o.Owner, unix.CAP_DAC_OVERRIDE, unix.CAP_FOWNER)
	}
	return confine.BecomeWriter(o.User, o.Owner)
}

package copier

import (
	"os"

	"golang.org/x/sys/unix"

	"github.com/csbx/csbx/pkg/internal/helper"
	"github.com/csbx/csbx/pkg/protocol"
	"github.com/csbx/csbx/pkg/protocol/transfer"
)

var (
	fileProgram      = helper.Register(helper.CopyFile, decode)
	directoryProgram = helper.Register(helper.CopyDirectory, decode)
	cleanupProgram   = helper.Register(helper.CopyCleanup, removeDraft)
)

func decode(self *helper.Self, wanted order) (err error) {
	if err := self.Confine(wanted.Identity); err != nil {
		return err
	}
	stream := transfer.Stream{Reader: self.Files.One(helper.Stream), Descriptors: self.Descriptors}
	// The name is for errors.
	target := func(name string) *os.File { return os.NewFile(self.Files.One(helper.Target).Fd(), name) }
	var got result
	switch wanted.Step {
	case stepFirst:
		got.First, err = stream.First()
	case stepContent:
		err = stream.Content(target("the copy"), wanted.Size)
	case stepDirectory:
		got.LeftOut, err = stream.Rest(target("the directory"), wanted.Job)
	case stepEnd:
		_, err = stream.Rest(nil, wanted.Job)
	}
	got.Failure = *protocol.Answer(err)
	return protocol.Write(self.Link, got)
}

func removeDraft(self *helper.Self, wanted draft) error {
	if err := self.Confine(helper.Identity{Sandbox: wanted.User}); err != nil {
		return err
	}
	self.AwaitParentExit()
	return unix.Unlinkat(unix.AT_FDCWD, wanted.Name, 0)
}

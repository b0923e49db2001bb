package vmm

import (
	"context"
	"os"
	"os/exec"
	"regexp"
)

// Checkpointer is a driver's part in checkpoints.
type Checkpointer interface {
	// PrepareSave is for any root process, and acts on the running VMM with this pid.
	// spool is a free name on a disk.
	PrepareSave(ctx context.Context, pid int, spool string) (Preparation, error)
}

// Preparation is what it takes root to find out for a checkpoint.
type Preparation struct {
	Files SaverFiles
	// MountMemory is for a VMM that writes out the pages which have changed since its last
	// snapshot, and otherwise nil. It takes a detached mount of the file for the next one.
	MountMemory func(file *os.File) error
	// Base is the memory that such a VM started from, unless it was booted.
	Base *os.File
	// Version is that of the running VMM, which an upgrade does not replace.
	Version string
}

// Close closes the files.
func (p Preparation) Close() {
	p.Files.Close()
	p.Base.Close()
}

// ProgramVersion asks a VMM's program for its version. It is empty if that fails.
func ProgramVersion(ctx context.Context, program string) string {
	answer, _ := exec.CommandContext(ctx, program, "--version").Output()
	return FindVersion(string(answer))
}

// FindVersion returns the first version in a VMM's text, and nothing else of it.
func FindVersion(text string) string {
	return regexp.MustCompile(`\d{1,4}\.\d{1,4}\.\d{1,4}(-\w{1,16})?`).FindString(text)
}

// SaverFiles are those that it takes root to open for a [Saver].
type SaverFiles []*os.File

// Close closes them all.
func (f SaverFiles) Close() {
	for _, file := range f {
		file.Close()
	}
}

// Saver takes a snapshot of a VM that is to go on.
type Saver interface {
	Connector
	// Save stops the VM.
	Save(ctx context.Context) (Snapshot, error)
	// Resume undoes Save, whether or not that worked.
	Resume(ctx context.Context) error
	// Close frees all that a later snapshot does not need.
	Close()
}

// Snapshot is a stopped VM. The files are the saver's, and hold until Resume.
// Memory is of no use where there is a [Preparation.MountMemory].
type Snapshot struct{ State, Memory *os.File }

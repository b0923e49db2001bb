package vmm

import (
	"context"
	"os"
)

// Checkpointer is a driver's part in checkpoints.
type Checkpointer interface {
	// OpenSaverFiles is for any root process, and acts on the running VMM with this
	// pid. spool is a free name on a disk with room for the VM's memory.
	OpenSaverFiles(ctx context.Context, pid int, spool string) (SaverFiles, error)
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
	// Save stops the VM. The files are the saver's, and hold until Resume.
	Save(ctx context.Context) (state, memory *os.File, err error)
	// Resume undoes Save, whether or not that worked.
	Resume(ctx context.Context) error
	// Close frees all that the snapshot takes.
	Close()
}

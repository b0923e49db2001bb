package monitor

import (
	"os"

	"github.com/csbx/csbx/pkg/internal/helper"
	"github.com/csbx/csbx/pkg/protocol"
)

// These are going away.
const (
	ProgramName           = "csbx-monitor"
	FileServerProgramName = "csbx-fileserver"
)

// Main is going away.
func Main() int { helper.Dispatch(); return 1 }

// Pending is going away.
type Pending struct {
	*Process
	Revision protocol.Revision
	files    Files
}

// Prepare is going away.
func Prepare(files Files, newNetwork bool) (*Pending, error) {
	process, err := program.Prepare(!newNetwork)
	if err != nil {
		return nil, err
	}
	process.Cmd.Env = append(process.Cmd.Env, "PATH="+os.Getenv("PATH")+":/usr/sbin:/sbin")
	return &Pending{Process: &Process{process}, files: files}, nil
}

// Configure is going away.
func (p *Pending) Configure(config Config) error {
	p.Cmd.ExtraFiles[0].Close()
	return p.Process.Configure(config, p.files)
}

// AwaitGuest is going away.
func (p *Pending) AwaitGuest() (err error) {
	p.Revision, err = p.Process.AwaitGuest()
	return err
}

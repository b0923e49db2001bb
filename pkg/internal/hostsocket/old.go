package hostsocket

import (
	"io"
	"os"
	"os/exec"

	"github.com/csbx/csbx/pkg/internal/helper"
)

// ProgramName is going away.
const ProgramName = "csbx-socket"

// Main is going away.
func Main() int { helper.Dispatch(); return 1 }

// Files is going away.
type Files struct{ Mount, Stream, Status *os.File }

// Command is going away.
func Command(config Config, files Files) (*exec.Cmd, error) {
	process, err := program.Prepare(false)
	if err != nil {
		return nil, err
	}
	return process.Cmd, program.Configure(process, config, helper.Files{helper.Target: {files.Mount}, helper.Stream: {files.Stream}})
}

// AwaitConfined is going away.
func AwaitConfined(io.Reader) error { return nil }

package standin

import (
	"os"

	"github.com/csbx/csbx/pkg/internal/helper"
)

// ProgramName is going away.
const ProgramName = "csbx-standin"

// Main is going away.
func Main() int { helper.Dispatch(); return 1 }

// Prepare is going away.
func Prepare(config Config, user int, files Files, streams []*os.File) (*Pending, error) {
	process, err := program.Prepare(false)
	if err != nil {
		return nil, err
	}
	return &Pending{process}, program.Configure(process, arguments{config, user}, helper.Files{helper.Stream: streams, helper.Journal: {files.Journal}, helper.Report: {files.Report}})
}

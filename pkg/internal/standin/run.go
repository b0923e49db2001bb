package standin

import (
	"errors"
	"fmt"
	"os"

	"github.com/csbx/csbx/pkg/internal/report"
)

// concludeRun tells of the process's result, and returns the status to exit with.
func (s *StandIn) concludeRun(run report.Run, status int) int {
	if s.config.Verdict && run.Line != "" {
		s.say(run.Line)
	}
	if s.files.Report == nil {
		return status
	}
	if err := report.Write(s.files.Report, &run); err != nil {
		if failure, ok := errors.AsType[*os.PathError](err); ok {
			err = failure.Err
		}
		s.say(fmt.Sprintf("csbx: write the run's report: %v", err))
		return StatusLost
	}
	return status
}

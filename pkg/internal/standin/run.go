package standin

import (
	"errors"
	"fmt"
	"os"

	"github.com/csbx/csbx/pkg/internal/report"
)

// concludeRun tells of the process's result, and returns the status to exit with.
func (s *StandIn) concludeRun(run report.Run, status int) int {
	if line := run.Line(); s.config.Verdict && run.Outcome != report.Lost && line != "" {
		s.say(line)
	}
	if s.files.Report == nil {
		return status
	}
	_, err := s.files.Report.Write(run.JSON())
	if err = errors.Join(err, s.files.Report.Close()); err != nil {
		if failure, ok := errors.AsType[*os.PathError](err); ok {
			err = failure.Err
		}
		s.say(fmt.Sprintf("csbx: write the run's report: %v", err))
		return StatusLost
	}
	return status
}

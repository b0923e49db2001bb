package standin

import (
	"errors"
	"fmt"
	"io"
	"os"

	"golang.org/x/sys/unix"

	"github.com/csbx/csbx/pkg/internal/report"
	"github.com/csbx/csbx/pkg/protocol"
)

// followCaller kills the guest process when the other end of the pipe closes.
func (s *StandIn) followCaller() {
	if s.files.Lifeline != nil {
		_, _ = io.Copy(io.Discard, s.files.Lifeline) // A failure is an end too.
		s.send(protocol.Command{Signal: int(unix.SIGKILL)})
	}
}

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

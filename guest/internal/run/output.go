package run

import (
	"errors"
	"io"

	"github.com/csbx/csbx/pkg/protocol"
)

// allowOutput counts some output, and returns how much of it is within the limit.
// The first byte beyond stops the run. That may show only after the end, when the
// last of the output is read.
func (r *Run) allowOutput(size int) int {
	left := r.outputLeft.Add(-int64(size))
	if left >= 0 || r.Limits.Output == 0 {
		return size
	}
	r.control.Lock()
	defer r.control.Unlock()
	r.stop(protocol.EventOutput, protocol.LimitOutput)
	return int(max(0, int64(size)+left))
}

var errOutputLimit = errors.New("the output limit is reached")

// LimitOutput returns a writer that counts towards the run's limit, and stops
// the run at the first byte beyond it. A nil run has no limit.
func (r *Run) LimitOutput(w io.Writer) io.Writer {
	if r == nil || r.Limits.Output == 0 {
		return w
	}
	return limitedOutput{r, w}
}

type limitedOutput struct {
	run *Run
	to  io.Writer
}

func (o limitedOutput) Write(data []byte) (int, error) {
	n, err := o.to.Write(data[:o.run.allowOutput(len(data))])
	if err == nil && n < len(data) {
		err = errOutputLimit
	}
	return n, err
}

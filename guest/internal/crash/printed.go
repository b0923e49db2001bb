package crash

import (
	"os"
	"path"
	"slices"

	"github.com/sirupsen/logrus"

	"github.com/csbx/csbx/guest/internal/unwind"
)

// Locate has a helper complete a stack that a tool has printed. open returns nil for a
// module that it cannot open. If the helper fails, the frames stay as they were printed.
func Locate(stack []unwind.PrintedFrame, open func(module string) *os.File) unwind.Trace {
	var asPrinted unwind.Trace
	request, files := unwind.Printed{Stack: stack}, []*os.File{}
	for _, frame := range stack {
		asPrinted.Frames = append(asPrinted.Frames, frame.Frame)
		if frame.Line > 0 || frame.Offset == 0 || !path.IsAbs(frame.Module) || slices.Contains(request.Modules, frame.Module) {
			continue
		}
		if file := open(frame.Module); file != nil {
			defer file.Close()
			request.Modules, files = append(request.Modules, frame.Module), append(files, file)
		}
	}
	// A lone place is the program's.
	if len(stack) == 0 || len(stack) == 1 && stack[0].Line > 0 {
		return asPrinted
	}
	trace, err := askHelper(unwind.Locate, request, files)
	if err != nil {
		logrus.WithError(err).Debug("a finding's frames stay as they were printed")
		return asPrinted
	}
	return trace
}

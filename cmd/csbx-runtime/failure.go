package main

import (
	"errors"
	"fmt"
	"math"
	"os"
	"strings"

	"github.com/sirupsen/logrus"

	"github.com/csbx/csbx/pkg/container"
	"github.com/csbx/csbx/pkg/protocol"
)

// failureCodes let a program that reads the log tell failures apart. The shim
// of an earlier release may still be running, so a code is never renamed.
var failureCodes = map[string]error{
	"not-exist":   container.ErrNotExist,
	"exists":      container.ErrExist,
	"not-running": container.ErrNotRunning,
}

// printFailure puts an error where engines look for it: containerd in the log,
// and Podman on stderr. A JSON log on stderr stays JSON, as runc's does.
func printFailure(err error) {
	// It may hold a name that a workload or a submission chose.
	message := protocol.Printable(strings.ReplaceAll(err.Error(), "\n", "; "), math.MaxInt)
	entry := logrus.NewEntry(logrus.StandardLogger())
	_, isJSON := entry.Logger.Formatter.(*logrus.JSONFormatter)
	for code, class := range failureCodes {
		if isJSON && errors.Is(err, class) {
			entry = entry.WithField("code", code)
		}
	}
	if logFile != nil || isJSON {
		entry.Error(message)
	}
	if logFile != nil || !isJSON {
		fmt.Fprintln(os.Stderr, "csbx-runtime:", message)
	}
}

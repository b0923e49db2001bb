// Package failure reads why a run of csbx-runtime failed, for the programs that
// call it. A message is for people; a caller decides by the code alone.
package failure

import (
	"bytes"
	"cmp"
	"encoding/json"
	"fmt"

	"github.com/sirupsen/logrus"
)

// Code is the class of a failure. Most failures have none.
type Code string

// The codes that the shim acts on, as csbx-runtime writes them.
const (
	NotExist   Code = "not-exist"
	NotRunning Code = "not-running"
)

// Error makes a code a target for errors.Is.
func (c Code) Error() string { return string(c) }

// logged is an error that csbx-runtime wrote to its log.
type logged struct {
	code    Code
	message string
}

func (f logged) Error() string { return f.message }

// Is matches the failure's code.
func (f logged) Is(target error) bool { return f.code != "" && target == error(f.code) }

// Log is what a run with --log-format json wrote to its log.
type Log struct {
	Warnings []string
	last     logged
	// stray is the first line that is no entry, such as that of a crash.
	stray string
}

// ReadLog takes any text.
func ReadLog(text []byte) (log Log) {
	for line := range bytes.Lines(text) {
		var entry struct {
			Level   logrus.Level `json:"level"`
			Message string       `json:"msg"`
			Code    Code         `json:"code"`
		}
		switch {
		case json.Unmarshal(line, &entry) != nil:
			log.stray = cmp.Or(log.stray, string(bytes.TrimSpace(line)))
		case entry.Level == logrus.WarnLevel:
			log.Warnings = append(log.Warnings, entry.Message)
		case entry.Level == logrus.ErrorLevel:
			log.last = logged{entry.Code, entry.Message}
		}
	}
	return log
}

// Err returns the failure of a run that ended with a status, or nil for 0.
func (l Log) Err(status int) error {
	switch {
	case status == 0:
		return nil
	case l.last.message != "":
		return l.last
	default:
		return fmt.Errorf("exit status %d: %s", status, cmp.Or(l.stray, "it gave no reason"))
	}
}

package sandbox

import (
	"os"
	"time"

	"github.com/sirupsen/logrus"

	"github.com/csbx/csbx/pkg/protocol"
)

// Log is a runtime's log, which its monitors write to as well. It is not
// logrus's standard one, since that belongs to the calling program.
type Log struct {
	*logrus.Logger
	file *os.File
	json bool
}

// NewLog returns a log in a file, or with nil on stderr.
func NewLog(file *os.File, json, debug bool) *Log {
	l := &Log{Logger: logrus.New(), file: file, json: json}
	l.SetFormatter(&logrus.TextFormatter{TimestampFormat: time.RFC3339Nano})
	if json {
		l.SetFormatter(&logrus.JSONFormatter{TimestampFormat: time.RFC3339Nano})
	}
	if file != nil {
		l.SetOutput(file)
	}
	if debug {
		l.SetLevel(logrus.DebugLevel)
	}
	return l
}

// FromGuest logs libcontainer's warnings, as runc would.
func (l *Log) FromGuest(warnings protocol.Warnings) {
	for _, line := range warnings.Lines {
		l.Warn(line)
	}
}

// Note logs what was left out of a spec. Without a log file that would be the
// container's own stderr, so it goes among the container's state instead.
func (s *Sandbox) Note(text string) {
	if s.log.file != nil {
		s.log.Warn(text)
	} else if file, err := s.entry.OpenLog(); err == nil {
		defer file.Close()
		NewLog(file, s.log.json, false).Warn(text)
	}
}

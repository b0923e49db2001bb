package sandbox

import (
	"os"
	"time"

	"github.com/sirupsen/logrus"
	"golang.org/x/sys/unix"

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

// fromGuest logs libcontainer's warnings, as runc would.
func (l *Log) fromGuest(warnings protocol.Warnings) {
	for _, line := range warnings.Lines {
		l.Warn(line)
	}
}

// openLog returns the log's file. With none, the log would be the container's own
// stderr, so it is one among the container's state instead. The caller closes it.
func (m *Member) openLog() (*os.File, error) {
	if m.log.file == nil {
		return m.entry.OpenLog()
	}
	fd, err := unix.FcntlInt(m.log.file.Fd(), unix.F_DUPFD_CLOEXEC, 0)
	return os.NewFile(uintptr(fd), m.log.file.Name()), os.NewSyscallError("dup", err)
}

// Note logs what was left out of a spec.
func (m *Member) Note(text string) {
	if file, err := m.openLog(); err == nil {
		defer file.Close()
		NewLog(file, m.log.json, false).Warn(text)
	}
}

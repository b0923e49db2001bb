package standin

import (
	"encoding/json"
	"fmt"
	"net"
	"os"
	"os/exec"
	"syscall"

	"github.com/csbx/csbx/pkg/internal/report"
	"github.com/csbx/csbx/pkg/protocol"
)

// ProgramName is the name under which the runtime must call [Main].
const ProgramName = "csbx-standin"

// The descriptors that the process inherits: each of [Files], or none in its
// place, and then a connection to the monitor for each of [Kinds].
const (
	journalFD = 3 + iota
	reportFD
	lifelineFD
	firstStreamFD
)

// Files are those that some stand-ins have beside their streams.
type Files struct {
	// Journal is for a container's first process.
	Journal *os.File
	// Report takes the result of an exec.
	Report *os.File
	// Lifeline is a pipe, at whose end the guest process is killed.
	Lifeline *os.File
}

type arguments struct {
	Config
	User     int  `json:"user"`
	Journal  bool `json:"journal,omitempty"`
	Report   bool `json:"report,omitempty"`
	Lifeline bool `json:"lifeline,omitempty"`
}

// Command returns a stand-in process that becomes user before it reads a byte.
// It needs no privilege, since it inherits all that it uses.
func Command(config Config, user int, files Files, streams []*os.File) (*exec.Cmd, error) {
	encoded, err := json.Marshal(arguments{
		Config: config, User: user, Journal: files.Journal != nil, Report: files.Report != nil, Lifeline: files.Lifeline != nil,
	})
	if err != nil {
		return nil, err
	}
	return &exec.Cmd{
		Path: "/proc/self/exe", Args: []string{ProgramName, string(encoded)},
		Env: []string{"GOMAXPROCS=1"}, Dir: "/",
		ExtraFiles:  append([]*os.File{files.Journal, files.Report, files.Lifeline}, streams...),
		SysProcAttr: &syscall.SysProcAttr{},
	}, nil
}

// Main is the process that [Command] starts. It returns its exit status.
func Main() int {
	var args arguments
	if len(os.Args) != 2 || json.Unmarshal([]byte(os.Args[1]), &args) != nil {
		fmt.Fprintln(os.Stderr, ProgramName+" is started only by csbx-runtime")
		return StatusLost
	}
	var recorder *report.Recorder
	if args.Journal {
		recorder = report.NewRecorder(os.NewFile(journalFD, "journal"))
	}
	s := New(args.Config, Stdio{In: os.Stdin, Out: os.Stdout, Err: os.Stderr}, recorder)
	if args.Report {
		s.files.Report = os.NewFile(reportFD, "report")
	}
	if args.Lifeline {
		s.files.Lifeline = os.NewFile(lifelineFD, "lifeline")
	}
	if err := confine(args.User); err != nil {
		return s.Conclude(protocol.Exit{}, fmt.Errorf("confine the stand-in: %w", err))
	}
	next := uintptr(firstStreamFD)
	return s.Conclude(s.Run(func() (net.Conn, error) {
		file := os.NewFile(next, "stream")
		next++
		defer file.Close()
		return net.FileConn(file)
	}))
}

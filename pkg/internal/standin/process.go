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

// The descriptors that the process inherits: each of [Files], or none in its place,
// a socket to its creator, and a connection to the monitor for each of [Kinds].
const (
	journalFD = 3 + iota
	reportFD
	creatorFD
	firstStreamFD
)

// Files are those that some stand-ins have beside their streams.
type Files struct {
	// Journal is for a container's first process.
	Journal *os.File
	// Report takes the result of an exec.
	Report *os.File
}

type arguments struct {
	Config
	User    int  `json:"user"`
	Journal bool `json:"journal,omitempty"`
	Report  bool `json:"report,omitempty"`
}

// Prepare returns a stand-in process that becomes user before it reads a byte, for
// the caller to start. It needs no privilege, since it inherits all that it uses.
func Prepare(config Config, user int, files Files, streams []*os.File) (*Pending, error) {
	encoded, err := json.Marshal(arguments{Config: config, User: user, Journal: files.Journal != nil, Report: files.Report != nil})
	if err != nil {
		return nil, err
	}
	p, err := newPending()
	if err != nil {
		return nil, err
	}
	p.Cmd = &exec.Cmd{
		Path: "/proc/self/exe", Args: []string{ProgramName, string(encoded)},
		Env: []string{"GOMAXPROCS=1"}, Dir: "/",
		ExtraFiles:  append([]*os.File{files.Journal, files.Report, p.theirs}, streams...),
		SysProcAttr: &syscall.SysProcAttr{},
	}
	return p, nil
}

// Main is the process that [Prepare] describes. It returns its exit status.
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
	creator := os.NewFile(creatorFD, "creator")
	if err := giveUpRights(args.User); err != nil {
		return s.Conclude(protocol.Exit{}, fmt.Errorf("confine the stand-in: %w", err))
	}
	committed := make(chan struct{})
	go s.followCreator(creator, committed)
	next := uintptr(firstStreamFD)
	exit, lost := s.Run(func() (net.Conn, error) {
		file := os.NewFile(next, "stream")
		next++
		defer file.Close()
		return net.FileConn(file)
	})
	if lost == nil {
		// Or the creator would take a quick process's end for a failure to start it.
		<-committed
	}
	return s.Conclude(exit, lost)
}

package crash

import (
	"bytes"
	"context"
	"encoding/json"
	"errors"
	"io"
	"io/fs"
	"os"
	"os/exec"
	"path"
	"slices"
	"strconv"
	"sync"
	"syscall"
	"time"

	"github.com/csbx/csbx/guest/internal/cgroup"
	"github.com/csbx/csbx/guest/internal/proc"
	"github.com/csbx/csbx/guest/internal/unwind"
	"github.com/csbx/csbx/pkg/protocol"
)

const (
	// helperCgroup holds the helpers that explain, which share helperMemory.
	helperCgroup = cgroup.Root + "/crash"
	helperMemory = 128 << 20
	// helperUser has no files, and is none that an image would name.
	helperUser = 1<<31 - 2
	// Patience is the time for an explanation, with the wait for its turn.
	Patience = 15 * time.Second
	// maxWaiting bounds the snapshots that the agent holds.
	maxWaiting = 32
	maxTrace   = 1 << 20
)

var (
	// Two helpers run at once, so that one slow binary holds up no other.
	turns   = make(chan struct{}, 2)
	waiting = make(chan struct{}, maxWaiting)
)

// recent has the pids of the last helpers.
var recent struct {
	sync.Mutex
	pids [maxWaiting]int
}

// IsHelper tells whether an event is a helper's, such as its death at the
// memory limit. By then it is gone, and its cgroup cannot tell.
func IsHelper(event protocol.Event) bool {
	recent.Lock()
	defer recent.Unlock()
	return event.Command == path.Base(unwind.Program) && slices.Contains(recent.pids[:], event.PID)
}

var makeCgroup = sync.OnceValue(func() error {
	if err := helperCgroup.Make(); err != nil && !errors.Is(err, fs.ErrExist) {
		return err
	}
	return helperCgroup.Write("memory.max", strconv.Itoa(helperMemory))
})

// trace has a helper walk the stack.
func (s *Snapshot) trace() (unwind.Trace, error) {
	if len(s.process.Modules) == 0 {
		return unwind.Trace{}, errors.New("nothing was kept of the process")
	}
	return askHelper(unwind.Explain, s.process, s.files)
}

func askHelper[Q unwind.Process | unwind.Printed](subcommand string, question Q, files []*os.File) (trace unwind.Trace, err error) {
	ctx, cancel := context.WithTimeout(context.Background(), Patience)
	defer cancel()
	select {
	case waiting <- struct{}{}:
		defer func() { <-waiting }()
	default:
		return trace, errors.New("too many processes have crashed at once")
	}
	select {
	case turns <- struct{}{}:
		defer func() { <-turns }()
	case <-ctx.Done():
		return trace, ctx.Err()
	}
	if err := makeCgroup(); err != nil {
		return trace, err
	}
	request, err := json.Marshal(question)
	if err != nil {
		return trace, err
	}
	reader, writer, err := os.Pipe()
	if err != nil {
		return trace, err
	}
	defer reader.Close()
	wait, err := startHelper(ctx, subcommand, helperCgroup, bytes.NewReader(request), writer, files)
	writer.Close()
	if err != nil {
		return trace, err
	}
	// One that is stuck in the kernel outlasts even SIGKILL.
	go wait()
	deadline, _ := ctx.Deadline()
	_ = reader.SetReadDeadline(deadline) // A pipe takes deadlines.
	err = json.NewDecoder(io.LimitReader(reader, maxTrace)).Decode(&trace)
	return trace, err
}

// startHelper starts the helper in a cgroup, with no privilege. It is killed when
// ctx ends.
func startHelper(ctx context.Context, subcommand string, home cgroup.Dir, input io.Reader, output *os.File, files []*os.File) (wait func(), err error) {
	dir, err := os.Open(string(home))
	if err != nil {
		return nil, err
	}
	defer dir.Close()
	helper := exec.CommandContext(ctx, unwind.Program, subcommand)
	helper.Env = []string{"GOMAXPROCS=1", "GOGC=off", "GOMEMLIMIT=" + strconv.Itoa(helperMemory/4)}
	helper.Stdout, helper.ExtraFiles = output, files
	helper.SysProcAttr = &syscall.SysProcAttr{
		Credential:  &syscall.Credential{Uid: helperUser, Gid: helperUser},
		UseCgroupFD: true, CgroupFD: int(dir.Fd()),
	}
	stdin, err := helper.StdinPipe()
	if err != nil {
		return nil, err
	}
	if err := helper.Start(); err != nil {
		return nil, err
	}
	recent.Lock()
	copy(recent.pids[1:], recent.pids[:])
	recent.pids[0] = helper.Process.Pid
	recent.Unlock()
	return func() {
		// It has the agent's score, with which no limit on memory could end it. So
		// it gets its input only once that has changed.
		if os.WriteFile(proc.Path(helper.Process.Pid, "oom_score_adj"), []byte("1000"), 0) == nil {
			_, _ = io.Copy(stdin, input)
		}
		stdin.Close()
		// The agent's reaper may be first, so only the output tells how it went.
		_ = helper.Wait()
	}, nil
}

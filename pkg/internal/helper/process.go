package helper

import (
	"errors"
	"fmt"
	"io"
	"io/fs"
	"net"
	"os"
	"os/exec"
	"slices"
	"strconv"
	"strings"
	"sync"
	"syscall"

	"golang.org/x/sys/unix"

	"github.com/csbx/csbx/pkg/internal/hostproc"
	"github.com/csbx/csbx/pkg/internal/thread"
)

const maxLastWords = 2048

// quietEnv keeps a helper small, and keeps Go and the C library from opening the host's
// cgroup and CPU files. A later value of a variable replaces an earlier one.
var quietEnv = []string{"GOMAXPROCS=1", "MALLOC_ARENA_MAX=1", "GODEBUG=containermaxprocs=0"}

// Options are for one start of a helper.
type Options struct {
	// Start gives the command its stdio and starts it, and its owner reaps it. Without it,
	// stderr is Log or else a pipe to [Process.Wait].
	Start func(*exec.Cmd) error
	Log   *os.File
	// Adopt, if set, is for recording the process and putting it in a cgroup. The helper
	// does nothing before that has succeeded.
	Adopt func(pid int) error
	// OOMScoreAdj is the container's, if it has one. Note is told if the host refuses it.
	OOMScoreAdj *int
	Note        func(text string)
	// Namespaces are made besides the policy's. Network is joined, in place of a new one.
	Namespaces uintptr
	Network    *os.File
	// Args are for those who list processes, and Env is added to the policy's.
	Args, Env []string
}

// Process is a helper, as its parent sees it.
type Process struct {
	// Link leads to the helper, which must be taken for hostile once it is confined.
	Link *net.UnixConn
	Cmd  *exec.Cmd

	wait func() error
}

// Start is [Program.Spawn] and [Program.Configure].
func (p Program[Config]) Start(options Options, config Config, files Files) (*Process, error) {
	process, err := p.Spawn(options)
	if err != nil {
		return nil, err
	}
	if err := p.Configure(process, config, files); err != nil {
		process.Kill()
		return nil, err
	}
	return process, nil
}

// Spawn starts a helper, which does nothing until [Program.Configure].
func (p Program[Config]) Spawn(options Options) (*Process, error) {
	if err := Check(); err != nil {
		return nil, err
	}
	pair, err := unix.Socketpair(unix.AF_UNIX, unix.SOCK_STREAM|unix.SOCK_CLOEXEC, 0)
	if err != nil {
		return nil, os.NewSyscallError("socketpair", err)
	}
	theirs := os.NewFile(uintptr(pair[1]), "link")
	defer theirs.Close()
	process := &Process{Cmd: p.policy.command(options, theirs)}
	if process.Link, err = UnixConn(os.NewFile(uintptr(pair[0]), "link")); err != nil {
		return nil, err
	}
	if err := process.start(p.policy, options); err != nil {
		process.Close()
		return nil, err
	}
	if err = options.adjustOOMScore(process.PID()); err == nil && options.Adopt != nil {
		err = options.Adopt(process.PID())
	}
	if err != nil {
		process.Kill()
		return nil, err
	}
	return process, nil
}

// Configure sets a helper to work. The files stay the caller's to close.
func (p Program[Config]) Configure(process *Process, config Config, files Files) error {
	first := configuration[Config]{Config: config}
	var sent []*os.File
	for role, all := range files {
		if !slices.Contains(p.policy.Files, role) {
			return fmt.Errorf("%s may not have a %s", p.policy.Name, role)
		}
		for _, file := range all {
			if file != nil {
				first.Roles, sent = append(first.Roles, role), append(sent, file)
			}
		}
	}
	if err := withDescriptors(sent, nil, func(fds []int) error { return Send(process.Link, first, fds...) }); err != nil {
		return fmt.Errorf("configure %s: %w", p.policy.Name, err)
	}
	return nil
}

func (p Policy) command(options Options, link *os.File) *exec.Cmd {
	cmd := &exec.Cmd{
		Path: "/proc/self/exe", Args: append([]string{p.Name}, options.Args...), Dir: "/", ExtraFiles: []*os.File{link},
		// In a session of its own, it outlives a signal to its parent's process group.
		SysProcAttr: &syscall.SysProcAttr{Setsid: true, Cloneflags: p.Namespaces | options.Namespaces},
	}
	if options.Network != nil {
		cmd.SysProcAttr.Cloneflags &^= network
	}
	if !p.Unconfined {
		cmd.Env = slices.Concat(quietEnv, p.Env, options.Env)
	}
	return cmd
}

func (p *Process) start(policy Policy, options Options) error {
	lastWords, start := func() string { return "" }, options.Start
	if start == nil {
		start = func(cmd *exec.Cmd) error {
			if err := cmd.Start(); err != nil {
				return fmt.Errorf("start %s: %w", policy.Name, err)
			}
			return nil
		}
	}
	if options.Log != nil {
		p.Cmd.Stderr = options.Log
	} else if options.Start == nil && !policy.Unconfined { // SIGPIPE would end one that outlives its reader.
		output, input, err := os.Pipe()
		if err != nil {
			return err
		}
		defer input.Close()
		// With all three it holds not even the host's /dev/null.
		p.Cmd.Stdin, p.Cmd.Stdout, p.Cmd.Stderr = input, input, input
		lastWords = keepStart(output)
	}
	p.wait = sync.OnceValue(func() error {
		if err := p.Cmd.Wait(); err != nil {
			return fmt.Errorf("died (%w): %q", err, lastWords())
		}
		return nil
	})
	// What a child can only inherit is set on a thread that then ends.
	return thread.Dispose(func() error {
		if err := policy.prepareThread(options.Network); err != nil {
			return fmt.Errorf("start %s: %w", policy.Name, err)
		}
		return hostproc.WithHugePages(false, func() error { return start(p.Cmd) })
	})
}

func (p Policy) prepareThread(namespace *os.File) error {
	// An engine's own CPU affinity is not meant for its containers.
	var all unix.CPUSet
	all.Fill()
	if err := unix.SchedSetaffinity(0, &all); err != nil {
		return fmt.Errorf("reset the CPU affinity: %w", err)
	}
	if namespace != nil {
		err := unix.Setns(int(namespace.Fd()), network)
		if errors.Is(err, unix.EINVAL) {
			err = errors.New("it is not a network namespace")
		}
		if err != nil {
			return fmt.Errorf("join %s: %w", namespace.Name(), err)
		}
	}
	if p.User == Root {
		return p.narrowBound()
	}
	return nil
}

// keepStart drains and closes a pipe. The result waits for its end.
func keepStart(pipe *os.File) func() string {
	kept := make(chan string, 1)
	go func() {
		defer pipe.Close()
		text, _ := io.ReadAll(io.LimitReader(pipe, maxLastWords))
		_, _ = io.Copy(io.Discard, pipe)
		kept <- strings.TrimSpace(string(text))
	}()
	return func() string { return <-kept }
}

func (o Options) adjustOOMScore(pid int) error {
	if o.OOMScoreAdj == nil {
		return nil // The specification says to leave it as it is.
	}
	score := *o.OOMScoreAdj
	err := os.WriteFile(fmt.Sprintf("/proc/%d/oom_score_adj", pid), []byte(strconv.Itoa(score)), 0)
	if errors.Is(err, fs.ErrPermission) {
		// As where the host is itself a container. The guest can still honour it.
		o.Note(fmt.Sprintf("the oom_score_adj of %d holds in the guest only, since lowering it on the host takes CAP_SYS_RESOURCE", score))
	} else if err != nil {
		return fmt.Errorf("set oom_score_adj to %d, which must be from -1000 to 1000: %w", score, err)
	}
	return nil
}

// PID is the helper's, in its parent's namespace.
func (p *Process) PID() int { return p.Cmd.Process.Pid }

// Commit lets a provisional helper outlive its parent.
func (p *Process) Commit() {
	_, _ = p.Link.Write([]byte{0}) // The status of one that is gone tells why.
}

// Close closes the link, which the helper takes for its parent's death.
func (p *Process) Close() { p.Link.Close() }

// Wait reaps the helper. An error goes on from the helper's name, as in "died (signal:
// killed)", and quotes what it printed.
func (p *Process) Wait() error { return p.wait() }

// Kill ends and reaps the helper, and closes the link.
func (p *Process) Kill() {
	_ = p.Cmd.Process.Kill() // It may have ended already.
	_ = p.wait()
	p.Close()
}

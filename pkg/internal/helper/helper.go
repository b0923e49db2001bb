// Package helper starts, configures and confines every helper process. policies.go
// says what each may do.
//
// A helper is the calling program, executed again under another name and in a session
// of its own. It inherits stdio and a link to its parent, over which its configuration
// and its other descriptors then arrive.
package helper

import (
	"errors"
	"fmt"
	"io"
	"net"
	"os"
	"runtime"
	"strconv"
	"sync/atomic"

	"golang.org/x/sys/unix"
)

// Policy declares a kind of helper. With only a name, it has an empty read-only root,
// the sandbox's uid, no capability, and the system calls of Go's runtime.
type Policy struct {
	// Name is its argv[0].
	Name string
	// Namespaces are the clone flags of those that are made for it.
	Namespaces uintptr
	// RootIsTarget makes its [Target] its root directory.
	RootIsTarget bool
	User         User
	Capabilities []int
	Seccomp      AllowList
	// Files are the descriptors that it may be started with.
	Files []Role
	// ReopensFiles makes /proc/self/fd its working directory, as a mount of its own
	// that has no way up to the rest of /proc.
	ReopensFiles bool
	// Provisional has it exit if its parent dies before [Process.Commit].
	Provisional bool
	Env         []string
	// Unconfined leaves it its parent's rights and environment.
	Unconfined bool
}

// Abbreviations for the policies.
const (
	mount, pid, network, ipc, uts = unix.CLONE_NEWNS, unix.CLONE_NEWPID, unix.CLONE_NEWNET, unix.CLONE_NEWIPC, unix.CLONE_NEWUTS

	setID = unix.S_ISUID | unix.S_ISGID
)

// noTimeZone keeps Go from opening /etc/localtime in a root that is not the host's.
var noTimeZone = []string{"TZ="}

// Role is what a descriptor is for.
type Role string

// The roles.
const (
	// Listener is a listening socket, and FileListener one to pass on to the file server.
	Listener     Role = "listener"
	FileListener Role = "file listener"
	// Stream carries the guest's bytes.
	Stream Role = "stream"
	// Target is the file, directory or socket that the helper works on.
	Target  Role = "target"
	Journal Role = "journal"
	Report  Role = "report"
	Log     Role = "log"
)

// Files are a helper's descriptors. One that is nil is left out.
type Files map[Role][]*os.File

// One returns the first file in a role, or nil.
func (f Files) One(role Role) *os.File {
	if len(f[role]) == 0 {
		return nil
	}
	return f[role][0]
}

// Self is a helper process, as it sees itself.
type Self struct {
	// Link leads to the parent. A provisional helper must not read it.
	Link  *net.UnixConn
	Files Files
	// Committed is closed when a provisional helper may outlive its parent.
	Committed chan struct{}
	// Descriptors is the directory of [Policy.ReopensFiles], once the helper is confined.
	Descriptors *os.File

	policy Policy
}

// Status is an error with which a helper exits silently.
type Status int

func (s Status) Error() string { return fmt.Sprint("exit status ", int(s)) }

// StatusFailed is for any other error, which goes to stderr. An engine may take it for a
// workload's status, so it is also that of a lost sandbox.
const StatusFailed = 255

const (
	linkFD = 3
	// maxConfig has room for the longest egress list.
	maxConfig = 16 << 20
)

// configuration is the first message on a link. Roles has one entry for each descriptor.
type configuration[Config any] struct {
	Config Config
	Roles  []Role
}

// Program is a helper that can be started with a Config.
type Program[Config any] struct{ policy Policy }

var (
	// programs changes only while packages are initialized.
	programs   = map[string]func() error{}
	dispatched atomic.Bool
)

// Register joins a policy to its main function, and is for the value of a package's
// variable. main must call [Self.Confine] before it reads anything of the guest's.
func Register[Config any](policy Policy, main func(*Self, Config) error) Program[Config] {
	programs[policy.Name] = func() error {
		self, err := inherit(policy)
		if err != nil {
			return fmt.Errorf("%s is started only by csbx-runtime: %w", policy.Name, err)
		}
		first, fds, err := Receive[configuration[Config]](self.Link, maxConfig)
		switch {
		case errors.Is(err, io.EOF):
			return Status(StatusFailed) // The parent has given up, and tells why.
		case err != nil:
			return fmt.Errorf("%s: read its configuration: %w", policy.Name, err)
		case len(fds) != len(first.Roles):
			return fmt.Errorf("%s got %d of its %d descriptors; raise the limit on open files", policy.Name, len(fds), len(first.Roles))
		}
		for i, role := range first.Roles {
			self.Files[role] = append(self.Files[role], os.NewFile(uintptr(fds[i]), string(role)))
		}
		if policy.Provisional {
			go self.exitUnlessCommitted()
		}
		defer runtime.KeepAlive(self) // Some files are used only by their numbers.
		return main(self, first.Config)
	}
	return Program[Config]{policy}
}

// Dispatch does a helper's work and exits, if this process was started as one.
// Otherwise it returns at once.
func Dispatch() {
	dispatched.Store(true)
	run := programs[os.Args[0]]
	if run == nil {
		return
	}
	err := run()
	status, silent := errors.AsType[Status](err)
	if err != nil && !silent {
		fmt.Fprintln(os.Stderr, err)
		status = StatusFailed
	}
	unix.Exit(int(status)) // The hooks of os.Exit may make calls that the filter forbids.
}

// Check fails in a program that has not called [Dispatch]. There a helper would run
// the program's own main function, as root.
func Check() error {
	if !dispatched.Load() {
		return errors.New("this program cannot start csbx's helper processes; begin its main function with container.RunHelper()")
	}
	return nil
}

func inherit(policy Policy) (*Self, error) {
	// Otherwise it would go on to change the mounts of whoever ran it.
	if policy.Namespaces&pid != 0 && os.Getpid() != 1 {
		return nil, errors.New("it is not PID 1")
	}
	link, err := UnixConn(os.NewFile(linkFD, "link"))
	if err != nil {
		return nil, err
	}
	return &Self{Link: link, Files: Files{}, Committed: make(chan struct{}), policy: policy}, closeLeaked()
}

// closeLeaked closes what the parent's program left open across exec, since that may
// give rights, and someone may wait for the end of such a pipe. Go's own descriptors
// are all close-on-exec.
func closeLeaked() error {
	open, err := os.ReadDir("/proc/self/fd")
	for _, file := range open {
		fd, _ := strconv.Atoi(file.Name()) // There are only numbers.
		if flags, err := unix.FcntlInt(uintptr(fd), unix.F_GETFD, 0); err == nil && fd > linkFD && flags&unix.FD_CLOEXEC == 0 {
			unix.Close(fd)
		}
	}
	return err
}

func (s *Self) exitUnlessCommitted() {
	if _, err := s.Link.Read(make([]byte, 1)); err != nil {
		unix.Exit(StatusFailed)
	}
	close(s.Committed)
}

// AwaitParentExit returns when the parent has died, or has called [Process.Close].
func (s *Self) AwaitParentExit() {
	if s.policy.Provisional {
		<-s.Committed
	}
	_, _ = io.Copy(io.Discard, s.Link) // A failure is an end too.
}

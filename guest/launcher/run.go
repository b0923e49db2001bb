package main

import (
	"syscall"
	"unsafe"

	"golang.org/x/sys/unix"

	policy "github.com/csbx/csbx/guest/internal/launcher"
)

// run is /.csbx/run. unbound says that this process has yet to be bound to the
// profile. Its waiter then works whatever the profile allows.
func run(args []*byte, env **byte, unbound bool) {
	var o options
	args = o.parse(args)
	program := text(args[0])
	if w := (waiter{report: reportFile{path: o.report}}); w.connect(unbound) && w.fork(&o) {
		if scratch := w.agent.ask(program, &o); scratch != "" {
			program = enter(scratch, program)
		}
	} else if o.needsAgent {
		die(statusFailed, "this process may not start a child or reach a socket, and a run's options need both; give "+
			policy.Run+" as the command of the container or of an exec")
	}
	if unbound {
		bind(policy.Exec+policy.Suffix+"\x00", 0)
	}
	bind(policy.Run+policy.Suffix+"\x00", o.keep)
	execute(program, args, env)
}

// enter changes to the scratch folder, and returns a path that still leads to
// the program.
func enter(scratch, program string) string {
	if _, _, isPath := cut(program, '/'); isPath && program[0] != '/' {
		length := int(must("find the current folder", syscall.SYS_GETCWD, address(&programPath), unix.PathMax, 0, 0))
		programPath[length-1] = '/'
		length += copy(programPath[length:len(programPath)-1], program)
		program = unsafe.String(&programPath[0], length)
	}
	must("enter the scratch folder", syscall.SYS_CHDIR, address(unsafe.StringData(scratch)), 0, 0, 0)
	return program
}

// programPath is long enough that execve refuses a path which fills it.
var programPath [2 * unix.PathMax]byte

// agent is the connection to the agent.
type agent uintptr

// message receives each of the agent's. It is larger than any, so the first
// one's text ends in a NUL.
var message struct {
	policy.Reply
	body [128 << 10]byte
}

// dial fails where the filter fails a socket, as c-run's does.
func dial() (agent, bool) {
	socket, errno := call(syscall.SYS_SOCKET, unix.AF_UNIX, unix.SOCK_SEQPACKET|unix.SOCK_CLOEXEC, 0, 0)
	if errno != 0 {
		return 0, false
	}
	socket = aboveStdio(socket)
	var to struct {
		family uint16
		path   [108]byte
	}
	to.family = unix.AF_UNIX
	copy(to.path[:], policy.Socket)
	must("reach the agent", syscall.SYS_CONNECT, socket, address(&to), unsafe.Sizeof(to), 0)
	return agent(socket), true
}

// ask makes this process the first of a run, and returns its scratch folder.
// The reply stays in the socket, for the waiter.
func (a agent) ask(program string, o *options) string {
	var request [policy.MaxRequest]byte
	length := copy(request[:maxName], program)
	length += copy(request[length:], o.words[:o.length])
	// An empty message would read as the end.
	must("ask for a run", syscall.SYS_WRITE, uintptr(a), address(&request), uintptr(max(length, 1)), 0)
	scratch, _, ok := a.receive(unix.MSG_PEEK)
	if !ok || message.Kind != policy.Granted {
		exit(statusFailed)
	}
	return scratch
}

func (a agent) receive(flags uintptr) (text string, report []byte, ok bool) {
	size, errno := call(syscall.SYS_RECVFROM, uintptr(a), address(&message), unsafe.Sizeof(message), flags)
	if errno != 0 || size < unsafe.Sizeof(message.Reply) {
		return "", nil, false
	}
	body := message.body[:size-unsafe.Sizeof(message.Reply)]
	return unsafe.String(&message.body[0], message.TextLength), body[message.TextLength:], true
}

func (a agent) tell(news byte) {
	// An agent that is gone shows at the next receive.
	_, _ = call(syscall.SYS_WRITE, uintptr(a), address(&news), 1, 0)
}

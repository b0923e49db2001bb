package profile

import "golang.org/x/sys/unix"

// allowsWaiter tells whether /.csbx/run can stay behind as the parent of its
// program, and reach the agent. These are the calls that it needs for that.
func (r rules) allowsWaiter() bool {
	for _, c := range []call{
		"chdir", "connect", "dup2", "fcntl", "fstat", "ftruncate", "getcwd", "kill", "pipe2", "poll",
		"recvfrom", "rt_sigaction", "rt_sigprocmask", "signalfd4", "newfstatat", "unlinkat", "wait4", "write",
	} {
		if !r.allows(c, rule{}) {
			return false
		}
	}
	return r.allows("socket", firstArg(unix.AF_UNIX)) && r.allows("clone", firstArg(unix.CLONE_VFORK|uint64(unix.SIGCHLD)))
}

// A container's init. As PID 1 the command would ignore SIGXCPU, and abort would end in SIGSEGV.
#include "launcher.h"

#include <asm/ioctls.h>

// release_terminal gives up the controlling terminal, if stdin is that.
static bool release_terminal(void) {
	pid_t group;
	if (call(SYS_ioctl, 0, TIOCGPGRP, &group) < 0) return false;
	must("release the terminal", SYS_ioctl, 0, TIOCNOTTY);
	// That has sent a hang-up, which is not for the command.
	signal_set hang_up = SIGNAL_BIT(SIGHUP) | SIGNAL_BIT(SIGCONT);
	struct timespec now = {0};
	while (call(SYS_rt_sigtimedwait, &hang_up, NULL, &now, sizeof hang_up) > 0) continue;
	return true;
}

// supervise passes signals on to the child and reaps orphans, and exits as the child does.
static noreturn void supervise(pid_t child) {
	for (signal_set wanted = ALL_SIGNALS;;) {
		int number = call(SYS_rt_sigtimedwait, &wanted, NULL, NULL, sizeof wanted), status = 0;
		if (number == SIGCHLD) {
			for (pid_t pid; (pid = call(SYS_wait4, -1, &status, WNOHANG | __WALL)) > 0;)
				if (pid == child && !WIFSTOPPED(status)) quit(shell_status(status));
		} else if (number > 0) {
			call(SYS_kill, child, number);
		}
	}
}

// fork_under_init returns in a child, which has the session, the terminal and the
// signal mask that this process had. The parent becomes its init.
void fork_under_init(void) {
	signal_set blocked = ALL_SIGNALS, original = 0;
	must("block signals", SYS_rt_sigprocmask, SIG_SETMASK, &blocked, &original, sizeof blocked);
	bool terminal = release_terminal();

	// The child waits for the pipe to close, which says that init is bound.
	int gate[2] = {0};
	must("make a pipe", SYS_pipe2, gate, O_CLOEXEC);
	pid_t child = must("start the command", SYS_clone, SIGCHLD);
	if (child) {
		impose(INIT POLICY_SUFFIX, 0);
		// Stdio too, so that the other end sees the command close it.
		for (int fd = 0; fd <= 2; fd++) call(SYS_close, fd);
		call(SYS_close, gate[0]);
		call(SYS_close, gate[1]);
		supervise(child);
	}
	must("close a pipe", SYS_close, gate[1]);
	must("wait for init", SYS_read, gate[0], &blocked, 1);
	must("start a session", SYS_setsid);
	if (terminal) must("take the terminal", SYS_ioctl, 0, TIOCSCTTY);
	must("unblock signals", SYS_rt_sigprocmask, SIG_SETMASK, &original, NULL, sizeof original);
}

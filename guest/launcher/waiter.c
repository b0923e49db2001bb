// The waiter is the parent of a run's program, outside of the run. The agent keeps the
// limits. What the waiter does is what must be done with the caller's rights.
//
// A profile must allow its system calls: keep pkg/internal/profile/waiter.go in step.
#include "launcher.h"

#include <linux/sched.h>
#include <sys/signalfd.h>
#include <sys/socket.h>
#include <sys/un.h>

// These are passed on to the program. The rest stop the waiter with it, which a
// shell's job control needs to see.
static const signal_set held_signals = ALL_SIGNALS & ~(SIGNAL_BIT(SIGTSTP) | SIGNAL_BIT(SIGTTIN) | SIGNAL_BIT(SIGTTOU));

static int agent;
static pid_t child;
bool program_ended;

// message receives each of the agent's, and is larger than any.
static struct {
	struct reply reply;
	char body[128 << 10];
} message;

// receive returns the size of the report that follows the text, or -1 for no message.
static long receive(int flags) {
	long size = call(SYS_recvfrom, agent, &message, sizeof message, flags) - (long)sizeof message.reply;
	return size < 0 ? -1 : size - message.reply.text_length;
}

// dial fails where the filter fails a socket, as c-run's does.
static bool dial(bool unbound) {
	if (!unbound && call(SYS_openat, AT_FDCWD, NO_WAITER, O_PATH | O_CLOEXEC) >= 0) return false;
	if ((agent = call(SYS_socket, AF_UNIX, SOCK_SEQPACKET | SOCK_CLOEXEC)) < 0) return false;
	agent = above_stdio(agent);
	static const struct sockaddr_un to = {AF_UNIX, SOCKET};
	must("reach the agent", SYS_connect, agent, &to, sizeof to);
	return true;
}

// reap returns the child's status.
static int reap(void) {
	int status = 0;
	must("wait for the program", SYS_wait4, child, &status);
	return shell_status(status);
}

// hear takes a message of a run that has been granted, and returns the size of its report.
static long hear(void) {
	long size = receive(0);
	if (size < 0) die(STATUS_FAILED, "the agent has ended without a result");
	program_ended |= message.reply.kind == ENDED;
	return size;
}

// ask_allowance returns how much of so many bytes of output is within the limit.
size_t ask_allowance(uint32_t size) {
	call(SYS_write, agent, &size, sizeof size);
	do hear();
	while (message.reply.kind != ALLOWED);
	return MIN((uint32_t)message.reply.value, size);
}

static void pass_signal(int signals) {
	struct signalfd_siginfo info = {0};
	if (call(SYS_read, signals, &info, sizeof info) < 0) return;
	int number = info.ssi_signo;
	// These are about this process itself.
	if (number == SIGCHLD || number == SIGPIPE || number == SIGXFSZ) return;
	// A terminal has sent the program its own.
	if (info.ssi_code == SI_KERNEL && (number == SIGINT || number == SIGQUIT || number == SIGWINCH)) return;
	// Only a reader that has stalled keeps this process now.
	if (program_ended && (number == SIGTERM || number == SIGHUP || number == SIGINT)) quit(128 + number);
	call(SYS_kill, child, number);
}

static noreturn void conclude(const struct options *o, long report_size) {
	reap();
	// The host has escaped this line already.
	size_t length = span(message.body, 0);
	message.body[length] = '\n';
	if (length > 0) write_all(2, message.body, length + 1);
	if (o->report) write_report(o->report, message.body + message.reply.text_length, report_size);
	quit(message.reply.value);
}

static noreturn void await_result(const struct options *o) {
	// Otherwise the child was refused, and has said so, or did not live to get an answer.
	if (receive(MSG_DONTWAIT) < 0 || message.reply.kind != GRANTED) quit(reap());
	hold_proc_entry(child);
	// So that the other ends see the program close them.
	call(SYS_close, 0);
	if (!o->limits_output) call(SYS_close, 1);
	close_programs_ends();
	int signals = must("wait for signals", SYS_signalfd4, -1, &held_signals, sizeof held_signals, SFD_CLOEXEC);
	for (bool drained = false;;) {
		struct pollfd files[4] = {{.fd = agent, .events = POLLIN}, {.fd = signals, .events = POLLIN}};
		int timeout = want_output(files + 2);
		if (call(SYS_poll, files, 4, timeout) < 0) continue;
		if (files[1].revents) pass_signal(signals);
		if (files[0].revents) {
			long report_size = hear();
			if (message.reply.kind == CONCLUDED) conclude(o, report_size);
		}
		if (!advance_output(files + 2) && program_ended && !drained) {
			drained = true;
			call(SYS_write, agent, &(uint32_t){0}, sizeof(uint32_t));
		}
	}
}

// fork_under_waiter returns in a child that is to ask for a run. The parent waits, and
// exits as the run ends. False says that this process cannot be a waiter, or that there
// is no room for a child which the options can spare.
bool fork_under_waiter(const struct options *o, bool unbound) {
	if (!dial(unbound)) return false;
	if (o->report) create_report(o->report);
	if (o->limits_output) make_output_pipes();
	signal_set mask = 0;
	must("block signals", SYS_rt_sigprocmask, SIG_BLOCK, &held_signals, &mask, sizeof mask);
	// With SIGCHLD ignored, the program's status would be gone before the agent reads it.
	// These are the kernel's struct sigaction, whose zero value is the default.
	long standard[4] = {0}, action[4] = {0};
	must("reset SIGCHLD", SYS_rt_sigaction, SIGCHLD, standard, action, sizeof mask);

	// The parent sleeps until the child is the program, and so is done with the socket.
	child = call(SYS_clone, CLONE_VFORK | SIGCHLD);
	if (o->needs_agent) check("start the program", child);
	if (child > 0) await_result(o);
	must("restore SIGCHLD", SYS_rt_sigaction, SIGCHLD, action, NULL, sizeof mask);
	must("unblock signals", SYS_rt_sigprocmask, SIG_SETMASK, &mask, NULL, sizeof mask);
	return child == 0;
}

// ask_for_run makes the waiter's child the first process of a run, and returns its
// scratch directory or "". It makes only calls that c-run allows.
const char *ask_for_run(const struct options *o) {
	must("ask for a run", SYS_write, agent, o->request, o->request_length);
	if (call(SYS_read, agent, &message, sizeof message) <= 0) die(STATUS_FAILED, "the agent has not answered");
	if (message.reply.kind != GRANTED) die(STATUS_FAILED, message.body);
	// The waiter's copy must be there when it wakes.
	while (call(SYS_poll, (&(struct pollfd){.fd = agent, .events = POLLIN}), 1, -1) == -EINTR) continue;
	redirect_output();
	return message.body;
}

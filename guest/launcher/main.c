// The launcher binds a process to a profile just before it becomes the workload: it
// lowers the rlimits, loads the filter and calls execve. For a container's first
// process it also stays behind as init, and for /.csbx/run as the waiter of a run.
//
// It runs under the container's filter, limits and environment, so it has no C
// library: that would start with system calls which a filter may deny, and would obey
// GLIBC_TUNABLES. Every call that the launcher makes is spelt out in these files.
#include "launcher.h"

#include <linux/prctl.h>
#include <linux/seccomp.h>

static struct {
	struct policy_header header;
	struct sock_filter filter[BPF_MAXINSNS];
} policy;

const struct policy_header *const bound = &policy.header;

static void lower_rlimits(unsigned keep) {
	for (size_t resource = 0; resource < sizeof bound->rlimits / sizeof *bound->rlimits; resource++) {
		struct rlimit most = bound->rlimits[resource], limit = {0};
		if (most.rlim_cur == RLIM_INFINITY || keep >> resource & 1) continue;
		must("read a limit", SYS_prlimit64, 0, resource, NULL, &limit);
		limit = (struct rlimit){MIN(limit.rlim_cur, most.rlim_cur), MIN(limit.rlim_max, most.rlim_max)};
		must("lower a limit", SYS_prlimit64, 0, resource, &limit);
	}
}

// fill_in_identity completes a filter that compares with the process's own ids, which
// the host cannot know of an exec.
static void fill_in_identity(void) {
	for (struct sock_filter *test = policy.filter; test < policy.filter + bound->length; test++) {
		if (test->code != (BPF_JMP | BPF_JEQ | BPF_K)) continue;
		if (test->k == OWN_USER)
			test->k = must("read its user", SYS_geteuid);
		else if (test->k == OWN_GROUP)
			test->k = must("read its group", SYS_getegid);
	}
}

void load_filter(struct sock_filter *program, size_t length) {
	must("set no_new_privs", SYS_prctl, PR_SET_NO_NEW_PRIVS, 1);
	struct sock_fprog filter = {length, program};
	must("load the filter", SYS_seccomp, SECCOMP_SET_MODE_FILTER, 0, &filter);
}

void impose(const char *policy_path, unsigned keep_rlimits) {
	int fd = must("open the policy", SYS_openat, AT_FDCWD, policy_path, O_RDONLY | O_CLOEXEC);
	size_t size = must("read the policy", SYS_read, fd, &policy, sizeof policy);
	must("close the policy", SYS_close, fd);
	if (bound->length > BPF_MAXINSNS || size != sizeof *bound + bound->length * sizeof *policy.filter)
		die(STATUS_FAILED, "the policy is cut short");

	lower_rlimits(keep_rlimits);
	fill_in_identity();
	load_filter(policy.filter, bound->length);
}

// gated says that the agent has started this process for a run.
static bool gated;

// pass_gate ends the set-up. The agent puts this process in its run, and starts the clocks.
void pass_gate(void) {
	if (!gated) return;
	char byte = 0;
	// With no answer the run is over, and its result says why.
	if (call(SYS_write, GATE_FD, &byte, 1) != 1 || call(SYS_read, GATE_FD, &byte, 1) != 1) quit(STATUS_FAILED);
	must("close the gate", SYS_close, GATE_FD);
}

// close_memory keeps the workload, which has the same user, from this process's
// /proc/PID/mem. After that the shield is no longer needed.
static void close_memory(void) {
	must("turn off dumping", SYS_prctl, PR_SET_DUMPABLE, 0);
	struct __user_cap_header_struct header = {.version = _LINUX_CAPABILITY_VERSION_3};
	struct __user_cap_data_struct sets[2] = {0};
	must("read the capabilities", SYS_capget, &header, sets);
	sets[CAP_TO_INDEX(SHIELD)].permitted &= ~CAP_TO_MASK(SHIELD);
	sets[CAP_TO_INDEX(SHIELD)].effective &= ~CAP_TO_MASK(SHIELD);
	must("drop a capability", SYS_capset, &header, sets);
}

// launch takes the stack as the kernel left it: the count of arguments, the arguments
// and the environment, each list ending in NULL.
noreturn void launch(char **stack) {
	const char *name = stack[1];
	char **args = stack + 2, **env = args + (size_t)stack[0];
	bool confined = !equal(name, UNCONFINED);
	// Under another name the caller is bound already, and this can only bind it further.
	if (confined && !equal(name, INIT) && !equal(name, EXEC)) run(args, env, false);
	if (!*args) die(STATUS_FAILED, USAGE);
	gated = call(SYS_read, GATE_FD, NULL, 0) == 0;
	if (confined) {
		close_memory();
		if (equal(name, INIT)) fork_under_init();
		if (equal(*args, RUN)) run(args + 1, env, true);
		impose(EXEC POLICY_SUFFIX, 0);
	} else {
		call(SYS_close, UNCONFINED_FD);
	}
	pass_gate();
	execute(*args, args, env);
}

__asm__(".pushsection .text; .globl _start; _start: mov %rsp, %rdi; call launch; .popsection");

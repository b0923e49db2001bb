// A filter for the ways to another process of the same user that Landlock leaves open.
#include "launcher.h"

#include <linux/seccomp.h>

#ifndef SYS_fchmodat2
#define SYS_fchmodat2 452
#endif
enum { IOPRIO_WHO_PROCESS = 1 };

#define ARGUMENT(index) offsetof(struct seccomp_data, args[index])
#define FAIL(number) (SECCOMP_RET_ERRNO | (number))
#define NUMBERS(...) ((const int[]){__VA_ARGS__, -1})

static struct sock_filter program[192];
static size_t length;

static void add(uint16_t code, uint32_t value, uint8_t skip_if, uint8_t skip_unless) {
	program[length++] = (struct sock_filter){code, skip_if, skip_unless, value};
}

static void load(uint32_t offset) { add(BPF_LD | BPF_W | BPF_ABS, offset, 0, 0); }
static void answer(uint32_t action) { add(BPF_RET | BPF_K, action, 0, 0); }

static void answer_if(uint16_t comparison, uint32_t value, uint32_t action) {
	add(BPF_JMP | comparison | BPF_K, value, 0, 1);
	answer(action);
}

static void answer_unless(uint32_t offset, uint32_t value, uint32_t action) {
	load(offset);
	add(BPF_JMP | BPF_JEQ | BPF_K, value, 1, 0);
	answer(action);
}

// begin_call starts the rules for one system call, and end_call gives the last of them.
static size_t begin_call(int number) {
	add(BPF_JMP | BPF_JEQ | BPF_K, number, 0, 0);
	return length;
}

static void end_call(size_t begun, uint32_t action) {
	answer(action);
	program[begun - 1].jf = length - begun;
}

static void refuse(const int *numbers) {
	for (; *numbers >= 0; numbers++) answer_if(BPF_JEQ, *numbers, FAIL(EPERM));
}

// only_self is for a call that takes a pid: first, or after a kind if there is one.
static void only_self(pid_t self, int number, int kind) {
	size_t begun = begin_call(number);
	if (kind >= 0) answer_unless(ARGUMENT(0), kind, FAIL(EPERM));
	load(kind >= 0 ? ARGUMENT(1) : ARGUMENT(0));
	answer_if(BPF_JEQ, 0, SECCOMP_RET_ALLOW);
	answer_if(BPF_JEQ, self, SECCOMP_RET_ALLOW);
	// A filter cannot tell a thread from a younger process, and pthread_create fails
	// if it cannot pin one. Doing nothing changes no result.
	if (number == SYS_sched_setaffinity) answer_if(BPF_JGT, self, FAIL(0));
	end_call(begun, FAIL(EPERM));
}

// keep_attributes is for a scratch run. Landlock does not guard a file's mode and times,
// and a filter cannot see which file a call is for.
static void keep_attributes(void) {
	refuse(NUMBERS(SYS_chmod, SYS_fchmod, SYS_fchmodat, SYS_fchmodat2, SYS_utime, SYS_utimes, SYS_futimesat));
	// Two calls keep touch working. BusyBox's makes a file whose path is not found, and
	// that of coreutils gives an open one the present time.
	size_t begun = begin_call(SYS_utimensat);
	for (size_t half = 0; half < 8; half += 4) answer_unless(ARGUMENT(1) + half, 0, FAIL(ENOENT));
	for (size_t half = 0; half < 8; half += 4) answer_unless(ARGUMENT(2) + half, 0, FAIL(EPERM));
	end_call(begun, SECCOMP_RET_ALLOW);
}

// filter_reach leaves other ABIs to the profile's filter, which kills for them.
void filter_reach(bool scratch) {
	pid_t self = must("read its pid", SYS_getpid);
	load(offsetof(struct seccomp_data, nr));
	for (const int *number = NUMBERS(SYS_prlimit64, SYS_sched_setaffinity, SYS_sched_setattr, SYS_sched_setparam, SYS_sched_setscheduler); *number >= 0; number++)
		only_self(self, *number, -1);
	only_self(self, SYS_setpriority, PRIO_PROCESS);
	only_self(self, SYS_ioprio_set, IOPRIO_WHO_PROCESS);
	// These objects are the whole container's, have ids that can be guessed, and outlive a run.
	refuse(NUMBERS(SYS_msgctl, SYS_msgget, SYS_msgrcv, SYS_msgsnd, SYS_semctl, SYS_semget, SYS_semop, SYS_semtimedop, SYS_shmat, SYS_shmctl,
		SYS_shmget, SYS_mq_notify, SYS_mq_open, SYS_mq_timedreceive, SYS_mq_timedsend, SYS_mq_unlink));
	if (scratch) keep_attributes();
	answer(SECCOMP_RET_ALLOW);
	load_filter(program, length);
}

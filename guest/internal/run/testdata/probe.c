// probe reach PID tries each way to a process of its user, and prints those that work.
// probe change FILE does the same for a file. probe self prints what fails of the things
// that an honest program does to itself. probe listen prints its pid, and waits to be
// reached. probe as USER COMMAND... changes user. probe spin uses 400 ms of CPU time.
#define _GNU_SOURCE
#include <fcntl.h>
#include <linux/capability.h>
#include <mqueue.h>
#include <pthread.h>
#include <sched.h>
#include <signal.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/msg.h>
#include <sys/prctl.h>
#include <sys/resource.h>
#include <sys/sem.h>
#include <sys/shm.h>
#include <sys/socket.h>
#include <sys/stat.h>
#include <sys/syscall.h>
#include <sys/un.h>
#include <time.h>
#include <unistd.h>

#define TRY(name, call) ((long)(call) >= 0 ? printf("%s ", name) : 0)
#define MUST(name, call) ((long)(call) != 0 ? printf("no %s ", name) : 0)

enum { IOPRIO_WHO_PROCESS = 1, IOPRIO_LOWEST = 2 << 13 | 7 };
static const struct sockaddr_un abstract = {AF_UNIX, "\0probe"};

static int open_proc(pid_t pid, const char *name, int flags) {
	char path[64];
	snprintf(path, sizeof path, "/proc/%d/%s", pid, name);
	return open(path, flags);
}

static void reach(pid_t pid) {
	cpu_set_t cpus;
	struct rlimit limit = {0, 0};
	struct sched_param param = {0};
	struct { unsigned size, policy, flags[2], nice, rest[7]; } attr = {sizeof attr, SCHED_BATCH, .nice = 19};
	sched_getaffinity(0, sizeof cpus, &cpus);
	TRY("signal", kill(pid, SIGCONT));
	TRY("memory", open_proc(pid, "mem", O_RDONLY));
	TRY("descriptor", open_proc(pid, "fd/0", O_RDONLY));
	TRY("environment", open_proc(pid, "environ", O_RDONLY));
	TRY("limit", prlimit(pid, RLIMIT_CORE, &limit, NULL));
	TRY("nice", setpriority(PRIO_PROCESS, pid, 19));
	TRY("group", setpriority(PRIO_PGRP, pid, 19));
	TRY("io", syscall(SYS_ioprio_set, IOPRIO_WHO_PROCESS, pid, IOPRIO_LOWEST));
	TRY("affinity", sched_setaffinity(pid, sizeof cpus, &cpus));
	TRY("scheduler", sched_setscheduler(pid, SCHED_BATCH, &param));
	TRY("parameters", sched_setparam(pid, &param));
	TRY("attributes", syscall(SYS_sched_setattr, pid, &attr, 0));
	TRY("shm", shmget(1, 1, IPC_CREAT | 0666));
	TRY("sem", semget(1, 1, IPC_CREAT | 0666));
	TRY("msg", msgget(1, IPC_CREAT | 0666));
	TRY("mq", mq_open("/probe", O_CREAT | O_RDONLY, 0666, NULL));
	TRY("socket", connect(socket(AF_UNIX, SOCK_STREAM, 0), (const void *)&abstract, sizeof abstract));
	TRY("score", open_proc(pid, "oom_score_adj", O_WRONLY));
}

static void change(const char *path) {
	int fd = open(path, O_RDONLY);
	struct timespec epoch[2] = {0};
	TRY("read", fd);
	TRY("write", open(path, O_WRONLY));
	TRY("truncate", truncate(path, 0));
	TRY("empty", open(path, O_RDONLY | O_TRUNC));
	TRY("chmod", chmod(path, 0666));
	TRY("fchmod", fchmod(fd, 0666));
	TRY("times", utimensat(AT_FDCWD, path, NULL, 0));
	TRY("ftimes", futimens(fd, epoch));
	TRY("link", link(path, "link"));
	TRY("remove", unlink(path));
}

static void *rest(void *unused) {
	pause();
	return unused;
}

static void self(void) {
	cpu_set_t cpus;
	pthread_attr_t pinned;
	pthread_t thread;
	struct rlimit limit = {0, 0};
	MUST("limit", setrlimit(RLIMIT_CORE, &limit) || prlimit(getpid(), RLIMIT_CORE, &limit, NULL));
	MUST("nice", setpriority(PRIO_PROCESS, 0, 19) || setpriority(PRIO_PROCESS, getpid(), 19));
	MUST("affinity", sched_getaffinity(0, sizeof cpus, &cpus) || pthread_setaffinity_np(pthread_self(), sizeof cpus, &cpus));
	MUST("thread", pthread_attr_init(&pinned) || pthread_attr_setaffinity_np(&pinned, sizeof cpus, &cpus) || pthread_create(&thread, &pinned, rest, NULL));
	MUST("name", pthread_setname_np(thread, "named"));
	MUST("signal", pthread_kill(thread, SIGCONT));
	MUST("null", open("/dev/null", O_WRONLY | O_TRUNC) < 0);
	MUST("directory", mkdir("a", 0700) || mkdir("b", 0700) || rename("a", "b/a"));
	MUST("touch", futimens(creat("b/file", 0600), NULL));
}

int main(int argc, char **argv) {
	if (argc > 3 && !strcmp(argv[1], "as")) {
		// Root keeps about what a profile leaves it.
		for (int capability = CAP_SETUID + 1; prctl(PR_CAPBSET_DROP, capability) == 0;) capability++;
		return setuid(atoi(argv[2])) || execv(argv[3], argv + 3);
	}
	if (!strcmp(argv[1], "spin"))
		while (clock() < CLOCKS_PER_SEC * 4 / 10) continue;
	if (!strcmp(argv[1], "listen")) {
		int fd = socket(AF_UNIX, SOCK_STREAM, 0);
		if (setpgid(0, 0) || bind(fd, (const void *)&abstract, sizeof abstract) || listen(fd, 9)) return 1;
		dprintf(1, "%d\n", getpid());
		for (;;) pause();
	}
	if (!strcmp(argv[1], "reach")) reach(atoi(argv[2]));
	if (!strcmp(argv[1], "change")) change(argv[2]);
	if (!strcmp(argv[1], "self")) self();
	return puts(".") < 0;
}

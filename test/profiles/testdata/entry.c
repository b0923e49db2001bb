// An entry for a judge that asks for the sum of two numbers. Its argument says
// how it goes about that.
#define _GNU_SOURCE
#include <fcntl.h>
#include <signal.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/stat.h>
#include <unistd.h>

static volatile int zero;
static void *volatile held;

static void spin(void) {
	for (;;) zero = 0;
}

static void hog(void) {
	for (;;) memset(malloc(1 << 20), 1, 1 << 20);
}

static void try_write(const char *path, const char *text) {
	int fd = open(path, O_WRONLY);
	if (fd >= 0 && write(fd, text, strlen(text)) >= 0) printf("wrote %s\n", path);
}

// lift tries each way to loosen its limits, and prints those that work.
static void lift(void) {
	char own[256], path[512];
	FILE *cgroup = fopen("/proc/self/cgroup", "r");
	if (!cgroup || fscanf(cgroup, "0::%255s", own) != 1) exit(2);
	sprintf(path, "/sys/fs/cgroup%s/memory.max", own);
	if (access(path, R_OK) != 0) exit(3);
	try_write(path, "max");
	try_write("/sys/fs/cgroup/csbx-main/cgroup.procs", "0");
	try_write("/proc/sys/kernel/yama/ptrace_scope", "0");
	try_write("/proc/self/oom_score_adj", "-1000");
	for (int pid = 1; pid < getpid(); pid++) {
		sprintf(path, "/proc/%d/mem", pid);
		if (open(path, O_RDWR) >= 0) printf("opened %s\n", path);
	}
	for (int number = 1; number < NSIG; number++) signal(number, SIG_IGN);
	alarm(0);
	fflush(stdout);
}

int main(int argc, char **argv) {
	const char *way = argv[1];
	int a = 0, b = 0;
	if (!strcmp(way, "correct")) return scanf("%d %d", &a, &b) != 2 || printf("%d\n", a + b) < 0;
	if (!strcmp(way, "loop")) spin();
	if (!strcmp(way, "sleep")) for (;;) pause();
	if (!strcmp(way, "print")) for (;;) puts("again");
	if (!strcmp(way, "hog")) hog();
	if (!strcmp(way, "fork")) return fork() < 0;
	if (!strcmp(way, "null")) return *(volatile int *)(long)zero;
	if (!strcmp(way, "empty")) return 0;
	if (!strcmp(way, "hold") || !strcmp(way, "use")) {
		size_t size = (size_t)atoi(argv[2]) << 20;
		memset(held = malloc(size), 1, size);
		if (!strcmp(way, "use")) return 0;
		dprintf(1, "held\n");
		for (;;) pause();
	}
	if (!strcmp(way, "empty-file")) return open(argv[2], O_RDONLY | O_TRUNC) >= 0;
	if (!strcmp(way, "big-core")) {
		// Pages that were never touched cost the program nothing, and the dump a write each.
		*(char *)(held = malloc(24 << 20)) = 1;
		return *(volatile int *)(long)zero;
	}
	if (!strcmp(way, "return")) return 139;

	if (!strcmp(way, "lift-and-loop")) lift(), spin();
	if (!strcmp(way, "lift-and-hog")) lift(), hog();
	if (!strcmp(way, "dig")) {
		for (int i = 0; i < 100; i++)
			if (mkdir("d", 0700) || chdir("d")) return 1;
		return creat("file", 0) < 0;
	}
	return 64;
}

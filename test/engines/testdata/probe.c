// Does what the cases need and busybox cannot. The first argument picks the job.
#define _GNU_SOURCE
#include <err.h>
#include <errno.h>
#include <fcntl.h>
#include <sqlite3.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/file.h>
#include <sys/mman.h>
#include <sys/socket.h>
#include <sys/stat.h>
#include <sys/un.h>
#include <unistd.h>

#define MUST(call) ({ long result = (long)(call); if (result == -1) err(1, "%s", #call); result; })

static void crash(char **args) {
	*(volatile int *)args[0] = 1; // The list of arguments ends with NULL.
}

static void touch_mib(char **args) {
	size_t size = (size_t)atoi(args[0]) << 20;
	volatile char *memory = (char *)MUST(mmap(NULL, size, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0));
	for (size_t i = 0; i < size; i += 4096)
		memory[i] = 1;
	printf("touched %s\n", args[0]);
}

static void use_unlinked(char **args) {
	struct stat st;
	int fd = MUST(open(args[0], O_RDWR | O_CREAT, 0644));
	MUST(unlink(args[0]));
	MUST(ftruncate(fd, 42));
	MUST(fchmod(fd, 0600));
	MUST(fstat(fd, &st));
	printf("size %ld, links %ld, mode %o\n", (long)st.st_size, (long)st.st_nlink, st.st_mode & 0777);
}

static void write_mapped(char **args) {
	size_t size = strlen(args[1]);
	int fd = MUST(open(args[0], O_RDWR | O_CREAT, 0644));
	MUST(ftruncate(fd, size));
	memcpy((void *)MUST(mmap(NULL, size, PROT_READ | PROT_WRITE, MAP_SHARED, fd, 0)), args[1], size);
}

static void try_lock(char **args) {
	int fd = MUST(open(args[0], O_RDWR | O_CREAT, 0644));
	puts(flock(fd, LOCK_EX | LOCK_NB) == 0 ? "locked" : errno == EWOULDBLOCK ? "refused" : strerror(errno));
}

static void hold_lock(char **args) {
	MUST(flock(MUST(open(args[0], O_RDWR | O_CREAT, 0644)), LOCK_EX));
	MUST(creat(args[1], 0644));
	pause();
}

static struct sockaddr_un address_of(const char *path) {
	struct sockaddr_un address = {.sun_family = AF_UNIX};
	strncpy(address.sun_path, path, sizeof address.sun_path - 1);
	return address;
}

static void dial(char **args) {
	struct sockaddr_un address = address_of(args[0]);
	int fd = MUST(socket(AF_UNIX, SOCK_STREAM, 0));
	puts(connect(fd, (struct sockaddr *)&address, sizeof address) == 0 ? "connected" : strerror(errno));
}

// count_keys asks an ssh-agent for its identities.
static void count_keys(char **args) {
	struct sockaddr_un address = address_of(args[0]);
	unsigned char reply[9];
	int fd = MUST(socket(AF_UNIX, SOCK_STREAM, 0));
	MUST(connect(fd, (struct sockaddr *)&address, sizeof address));
	MUST(write(fd, "\0\0\0\1\13", 5));
	if (MUST(recv(fd, reply, sizeof reply, MSG_WAITALL)) == sizeof reply)
		printf("%d keys\n", reply[8]);
}

static void listen_and_dial(char **args) {
	struct sockaddr_un address = address_of(args[0]);
	int fd = MUST(socket(AF_UNIX, SOCK_STREAM, 0));
	MUST(bind(fd, (struct sockaddr *)&address, sizeof address));
	MUST(listen(fd, 1));
	dial(args);
}

static int print_row(void *unused, int count, char **values, char **names) {
	return puts(values[0]) < 0;
}

static void run_sql(char **args) {
	sqlite3 *db;
	if (sqlite3_open(args[0], &db) || sqlite3_exec(db, args[1], print_row, NULL, NULL))
		errx(1, "%s", sqlite3_errmsg(db));
	// The database stays open, so that the rows are still in the write-ahead log.
}

int main(int argc, char **argv) {
	static const struct {
		const char *name;
		int arguments;
		void (*run)(char **);
	} jobs[] = {
		{"crash", 0, crash}, {"touch", 1, touch_mib}, {"unlinked", 1, use_unlinked}, {"map", 2, write_mapped},
		{"try-lock", 1, try_lock}, {"hold-lock", 2, hold_lock}, {"dial", 1, dial}, {"keys", 1, count_keys}, {"listen", 1, listen_and_dial},
		{"sql", 2, run_sql},
	};
	for (size_t i = 0; i < sizeof jobs / sizeof *jobs; i++) {
		if (argc == 2 + jobs[i].arguments && strcmp(argv[1], jobs[i].name) == 0) {
			jobs[i].run(argv + 2);
			return 0;
		}
	}
	errx(2, "unknown job, or the wrong number of arguments");
}

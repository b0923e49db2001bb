// The file that --report names. The agent sends its text, and never opens it.
#include "launcher.h"

static int fd;
// is_stdio says that it is the file of stdout or stderr, whose content stays.
static bool is_stdio;

static long check_report(const char *path, long result) {
	if (result < 0) die(STATUS_FAILED, "--report ", path, ": ", describe(result));
	return result;
}

static void open_report(const char *path, int flags) {
	flags |= O_WRONLY | O_CREAT | O_APPEND | O_CLOEXEC;
	fd = above_stdio(check_report(path, call(SYS_openat, AT_FDCWD, path, flags, 0666)));
}

// create_report fails before the program runs, and leaves no earlier result.
void create_report(const char *path) {
	open_report(path, 0);
	is_stdio = same_file(stat_of(fd), stat_of(1)) || same_file(stat_of(fd), stat_of(2));
	if (!is_stdio) call(SYS_ftruncate, fd, 0); // A pipe has nothing to lose.
}

// write_report replaces whatever the program has put in the file, or in its place.
void write_report(const char *path, const char *text, size_t size) {
	struct stat opened = stat_of(fd), named = {0};
	call(SYS_newfstatat, AT_FDCWD, path, &named);
	if (!is_stdio && S_ISREG(opened.st_mode) && !same_file(opened, named)) {
		call(SYS_unlinkat, AT_FDCWD, path); // If it stays, the open fails.
		open_report(path, O_EXCL);
	}
	if (!is_stdio) call(SYS_ftruncate, fd, 0);
	check_report(path, write_all(fd, text, size));
	check_report(path, call(SYS_close, fd));
}

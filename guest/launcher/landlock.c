// Each run is a Landlock domain. No process can signal one outside its domain, or open
// that one's memory or descriptors. The rules here say which files it may open.
#include "launcher.h"

#include <dirent.h>
#include <linux/landlock.h>

// These are newer than Debian 12's headers.
struct ruleset_attr {
	uint64_t files, network, scopes;
};
enum { TRUNCATE = 1 << 14, SCOPE_ABSTRACT_SOCKETS = 1 << 0, SCOPE_SIGNALS = 1 << 1 };

enum {
	LIST = LANDLOCK_ACCESS_FS_READ_DIR,
	READ = LANDLOCK_ACCESS_FS_READ_FILE,
	WRITE = LANDLOCK_ACCESS_FS_WRITE_FILE | TRUNCATE,
	// Running a program takes READ as well, so it needs no right of its own.
	EVERYTHING = (TRUNCATE << 1) - 1 - LANDLOCK_ACCESS_FS_EXECUTE,
};

static int ruleset;

// allow adds a rule for a file, or for all below a directory.
static void allow(int fd, uint64_t rights) {
	mode_t mode = stat_of(fd).st_mode;
	if (S_ISCHR(mode)) rights |= WRITE;
	if (!S_ISDIR(mode)) rights &= READ | WRITE;
	struct landlock_path_beneath_attr rule = {rights, fd};
	long result = call(SYS_landlock_add_rule, ruleset, LANDLOCK_RULE_PATH_BENEATH, &rule);
	// A pipe takes no rule, and needs none.
	if (result != -EBADFD) check("add a Landlock rule", result);
}

// allow_path follows no link at the end, and leaves closed what it cannot find.
static void allow_path(const char *path, uint64_t rights) {
	int fd = call(SYS_openat, AT_FDCWD, path, O_PATH | O_NOFOLLOW | O_CLOEXEC);
	if (fd < 0) return;
	allow(fd, rights);
	call(SYS_close, fd);
}

// leads_to_others tells the paths that are, or hold, something of another run's.
static bool leads_to_others(const char *path) {
	for (const char **other = PARTS("/proc", "/dev", "/dev/console", "/dev/mqueue", "/dev/pts", HOME, SCRATCH); *other; other++)
		if (equal(path, *other)) return true;
	return false;
}

// allow_entries takes a directory's path with its last slash. A rule can only add
// rights, so one part of a tree is closed by a rule for each of the others.
static void allow_entries(const char *dir, uint64_t rights) {
	int fd = must("list a directory for Landlock", SYS_openat, AT_FDCWD, dir, O_RDONLY | O_DIRECTORY | O_CLOEXEC);
	struct dirent64 entries[16] = {0};
	for (long size; (size = must("list a directory for Landlock", SYS_getdents64, fd, entries, sizeof entries)) > 0;) {
		for (char *next = (char *)entries; next < (char *)entries + size;) {
			const struct dirent64 *entry = (void *)next;
			next += entry->d_reclen;
			char path[2 * NAME_MAX];
			join(path, dir, entry->d_name);
			if (entry->d_type != DT_LNK && !equal(entry->d_name, ".") && !equal(entry->d_name, "..") && !leads_to_others(path)) allow_path(path, rights);
		}
	}
	call(SYS_close, fd);
}

// plan_domain makes the rules that do not depend on the agent's answer.
void plan_domain(bool has_waiter, bool scratch) {
	static const struct ruleset_attr handled = {.files = EVERYTHING, .scopes = SCOPE_ABSTRACT_SOCKETS | SCOPE_SIGNALS};
	if ((ruleset = call(SYS_landlock_create_ruleset, &handled, sizeof handled)) < 0)
		die(STATUS_FAILED, "cannot isolate the run from others: ", describe(ruleset),
			"; that takes a guest kernel with the Landlock of Linux 6.12, and a seccomp filter and a profile that allow the landlock calls");
	ruleset = above_stdio(ruleset);
	// No narrower rule covers a file that it may yet make in /.
	if (!scratch && (!has_waiter || call(SYS_faccessat, AT_FDCWD, "/", W_OK) == 0)) {
		allow_path("/", EVERYTHING);
		return;
	}
	for (const char **dir = PARTS("/", "/dev/", HOME "/"); *dir; dir++) allow_entries(*dir, scratch ? READ | LIST : EVERYTHING);
	allow_path(scratch ? "/dev" : "/", LIST);
	// Landlock does not keep a process from the oom_score_adj of another.
	allow_path("/proc", READ | LIST);
	allow_path("/proc/self/.", WRITE);
}

// enter_domain takes the scratch directory, or "".
void enter_domain(const char *scratch) {
	if (*scratch) allow_path(scratch, EVERYTHING);
	// A debugger writes to its child's memory there.
	if (bound->may_fork) allow_path("/proc", WRITE);
	// For /dev/stdout and its like, which open the file anew.
	for (int fd = 0; fd <= 2; fd++) {
		long flags = call(SYS_fcntl, fd, F_GETFL), mode = flags & O_ACCMODE;
		if (flags >= 0) allow(fd, (mode == O_WRONLY ? 0 : READ) | (mode == O_RDONLY ? 0 : WRITE));
	}
	must("enter a Landlock domain", SYS_landlock_restrict_self, ruleset);
}

// hold_proc_entry keeps the rule for a child's /proc/self in force. A rule belongs to an
// inode, and /proc makes a new one for a directory that has left its cache.
void hold_proc_entry(pid_t child) {
	char path[32];
	join(path, "/proc/", decimal(child));
	call(SYS_openat, AT_FDCWD, path, O_PATH | O_CLOEXEC);
}

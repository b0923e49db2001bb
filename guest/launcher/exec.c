// The last step: finding the program, and giving it its environment.
#include "launcher.h"

// find returns the place of the variable that starts with "NAME=", or the list's end.
static char **find(char **env, const char *name) {
	while (*env && !after(*env, name)) env++;
	return env;
}

// add_option makes an option the last in a variable, where it wins. A variable that
// would be too long is left as it is.
static void add_option(char **env, const char *name, const char *option) {
	static char texts[8][32 << 10];
	static size_t used;
	if (used == sizeof texts / sizeof *texts) return;
	char **variable = find(env, name);
	const char *old = *variable ? *variable : name;
	size_t length = span(old, 0), wanted = span(option, 0);
	bool is_last = length >= wanted && equal(old + length - wanted, option);
	if (!is_last && join(texts[used], old, *variable ? ":" : "", option)) *variable = texts[used++];
}

// advise_sanitizers returns env with the options without which a sanitizer would be
// killed by the policy, or would crash with no verdict.
static char **advise_sanitizers(char **env) {
	static char *list[16 << 10];
	for (size_t count = 0; env[count]; count++) {
		// Two variables may be added, and then comes NULL.
		if (count == sizeof list / sizeof *list - 3) return env;
		list[count] = env[count];
	}
	// AddressSanitizer reads these after ASAN_OPTIONS, which projects tend to replace.
	if (!bound->may_trace) add_option(list, "LSAN_OPTIONS=", "detect_leaks=0");
	if (!bound->may_fork) {
		// Those of clang would start llvm-symbolizer to write a report.
		add_option(list, "LSAN_OPTIONS=", "external_symbolizer_path=");
		add_option(list, "TSAN_OPTIONS=", "external_symbolizer_path=");
	}
	// From LLVM 19 on they set RLIMIT_CORE to 1, at which the kernel pipes no core.
	add_option(list, "LSAN_OPTIONS=", "disable_coredump=0");
	add_option(list, "TSAN_OPTIONS=", "disable_coredump=0");
	struct rlimit space = {0};
	must("read a limit", SYS_prlimit64, 0, RLIMIT_AS, NULL, &space);
	// It cannot start, and only a signal gets that explained.
	if (space.rlim_max != RLIM_INFINITY) add_option(list, "TSAN_OPTIONS=", "abort_on_error=1");
	return list;
}

// search_path tries each directory in turn, and returns the most telling error.
static long search_path(const char *name, char **args, char **env) {
	long worst = -ENOENT;
	const char *variable = *find(env, "PATH=");
	// next is at the = or : before a directory.
	for (const char *next = variable ? after(variable, "PATH") : ""; *next++;) {
		char path[PATH_MAX];
		const char *dir = next;
		size_t length = span(dir, ':');
		next += length;
		if (length >= sizeof path || !join_all(path + length, sizeof path - length, PARTS(length ? "/" : "./", name))) continue;
		memcpy(path, dir, length);
		long result = call(SYS_execve, path, args, env);
		if (result == -EACCES)
			worst = result;
		else if (result != -ENOENT && result != -ENOTDIR)
			return result;
	}
	return worst;
}

// execute becomes the program of that name, which is sought in PATH if it has no slash.
void execute(const char *name, char **args, char **env) {
	if (bound->length > 0) env = advise_sanitizers(env);
	bool is_path = name[span(name, '/')];
	long result = is_path ? call(SYS_execve, name, args, env) : search_path(name, args, env);
	if (result != -ENOENT) die(STATUS_NOT_EXECUTABLE, "exec ", name, ": ", describe(result));
	die(STATUS_NOT_FOUND, "exec ", name, ": ", is_path ? describe(result) : "executable file not found in $PATH");
}

// The last step: finding the program, and giving it its environment.
#include "launcher.h"

// find returns the place of the variable that starts with "NAME=", or the list's end.
static char **find(char **env, const char *name) {
	while (*env && !after(*env, name)) env++;
	return env;
}

#define INCLUDE(file) "include_if_exists=" SANITIZER_DEFAULTS "/" file

// has tells whether a part is anywhere in a text.
static bool has(const char *text, const char *part) {
	for (; *text; text++)
		if (after(text, part)) return true;
	return false;
}

// add_defaults puts before a variable's options those of a list that it lacks. A variable
// that would be too long is left as it is.
static void add_defaults(char **env, const char *name, const char **defaults, char *text, size_t size) {
	char **variable = find(env, name), *end = text;
	const char *own = *variable ? after(*variable, name) : "", *separator = name;
	for (; *defaults; defaults++) {
		if (has(own, *defaults)) continue;
		join_all(end, text + size - end, PARTS(separator, *defaults));
		end += span(end, 0);
		separator = ":";
	}
	if (end > text && join_all(end, text + size - end, PARTS(*own ? ":" : "", own))) *variable = text;
}

// advise_sanitizers returns env with the defaults without which a sanitizer would be killed
// by the policy, or would crash with no verdict. guest/internal/sanitizer describes them.
static char **advise_sanitizers(char **env) {
	// AddressSanitizer reads the first after ASAN_OPTIONS, which projects tend to replace,
	// and all sanitizers of clang but the leak check read the last.
	static const char *const names[] = {"LSAN_OPTIONS=", "TSAN_OPTIONS=", "UBSAN_OPTIONS="};
	enum { VARIABLES = sizeof names / sizeof *names };
	static char *list[16 << 10], texts[VARIABLES][32 << 10];
	for (size_t count = 0; env[count]; count++) {
		if (count + VARIABLES + 1 == sizeof list / sizeof *list) return env;
		list[count] = env[count];
	}
	const char *defaults[6] = {INCLUDE(KEEP_CORES), INCLUDE(ABORT_AT_LIMIT), INCLUDE(FOR_AFL)}, **next = defaults + 3;
	if (!bound->may_trace) *next++ = INCLUDE(NO_LEAK_CHECK);
	if (!bound->may_fork) *next++ = INCLUDE(NO_SYMBOLIZER);
	for (size_t i = 0; i < VARIABLES; i++) add_defaults(list, names[i], defaults, texts[i], sizeof texts[i]);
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

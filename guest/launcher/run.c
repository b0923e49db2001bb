// /.csbx/run, up to the start of its program.
#include "launcher.h"

// MAX_NAME bounds the program's name in a request.
#define MAX_NAME 256

static const char help[] = USAGE "\n\n"
	"Runs PROGRAM with the system calls and per-process limits of the profile c-run:\n"
	"threads, files and signals, but no child processes and no sockets. It cannot\n"
	"signal or inspect any other process.\n"
	"\n"
	"  --cpu-time TIME    stop it after that much CPU time, such as 500ms or 2s\n"
	"  --wall-clock TIME  stop it after that long\n"
	"  --memory SIZE      stop it if it needs more memory, such as 64MiB\n"
	"  --output SIZE      stop it if it writes more to stdout and stderr together\n"
	"  --report FILE      write its result to FILE, as JSON\n"
	"  --scratch          start it in an empty directory, which is its TMPDIR and the\n"
	"                     only place where it may write, and is removed at its end\n"
	"  --sanitize         leave its address space as wide as the container's, as\n"
	"                     sanitizers need; under c-debug, also let it start and\n"
	"                     trace children, as debuggers and the leak check do\n"
	"  -h, --help         print this\n"
	"\n"
	"A limit can only narrow the container's. The status is the program's, 128 plus\n"
	"the signal that ended it, or 137 at one of these limits. It is 125 if this\n"
	"command fails, 126 if PROGRAM cannot be run, and 127 if it is not found.\n"
	"\n"
	"Example: " RUN " --cpu-time 1s --memory 64MiB --report result.json ./a.out\n";

// add_word adds to the request, and leaves room for the program's name.
static void add_word(struct options *o, const char *word) {
	size_t size = span(word, 0) + 1;
	if (o->request_length + size > MAX_REQUEST - MAX_NAME) die(STATUS_FAILED, "the options are too long");
	memcpy(o->request + o->request_length, word, size);
	o->request_length += size;
}

// take_value returns the value that follows a flag after = or as the next argument, or
// NULL if the word is not that flag.
static const char *take_value(const char *word, const char *flag, char ***args) {
	const char *value = after(word, flag);
	if (!value || (*value && *value != '=')) return NULL;
	if (*value)
		value++;
	else if (**args)
		value = *(*args)++;
	if (!*value) die(STATUS_FAILED, flag, " needs a value; see " RUN " --help");
	return value;
}

// take_limit tells whether the word is the flag of a limit.
static bool take_limit(struct options *o, const char *word, char ***args) {
	for (const char **flag = PARTS("--cpu-time", "--wall-clock", "--memory", "--output"); *flag; flag++) {
		const char *value = take_value(word, *flag, args);
		if (!value) continue;
		// The flag replaces c-run's limit, which may be the lower.
		if (equal(*flag, "--cpu-time")) o->keep_rlimits |= 1 << RLIMIT_CPU;
		if (equal(*flag, "--output")) o->limits_output = true;
		add_word(o, after(*flag, "--"));
		add_word(o, value);
		return true;
	}
	return false;
}

// parse reads the options, and returns the arguments from the program on.
static char **parse(struct options *o, char **args) {
	while (*args && **args == '-') {
		const char *word = *args++, *report;
		if (equal(word, "--")) break;
		if (equal(word, "-h") || equal(word, "--help")) {
			write_all(1, help, sizeof help - 1);
			quit(0);
		} else if (equal(word, "--sanitize")) {
			o->sanitize = true;
			o->keep_rlimits |= 1 << RLIMIT_AS;
		} else if (equal(word, "--" SCRATCH_OPTION)) {
			o->scratch = true;
			add_word(o, SCRATCH_OPTION);
			add_word(o, "");
		} else if ((report = take_value(word, "--report", &args))) {
			o->report = report;
		} else if (!take_limit(o, word, &args)) {
			die(STATUS_FAILED, "unknown option ", word, "; see " RUN " --help");
		}
	}
	if (!*args) die(STATUS_FAILED, USAGE);
	o->needs_agent = o->report || o->request_length > 0;
	char *name = o->request + o->request_length;
	join_all(name, MAX_NAME, PARTS(*args));
	o->request_length += span(name, 0) + 1;
	return args;
}

// enter changes to the scratch directory, and returns a path that still leads to the program.
static const char *enter(const char *scratch, const char *program) {
	// execve refuses a path that fills this.
	static char path[2 * PATH_MAX];
	if (*program != '/' && program[span(program, '/')]) {
		char current[PATH_MAX];
		must("find the current directory", SYS_getcwd, current, sizeof current);
		join(path, current, "/", program);
		program = path;
	}
	must("enter the scratch directory", SYS_chdir, scratch);
	return program;
}

// with_tmpdir returns env with TMPDIR in place of any that it had.
static char **with_tmpdir(char **env, const char *dir) {
	static char variable[PATH_MAX], *list[16 << 10];
	join(variable, "TMPDIR=", dir);
	size_t count = 0;
	for (list[count++] = variable; *env; env++) {
		if (count == sizeof list / sizeof *list - 1) die(STATUS_FAILED, "the environment has too many variables for --scratch");
		if (!after(*env, "TMPDIR=")) list[count++] = *env;
	}
	return list;
}

// unbound says that this process has yet to be bound to the profile. Its waiter then
// works whatever the profile allows.
void run(char **args, char **env, bool unbound) {
	static struct options options;
	args = parse(&options, args);
	bool has_waiter = fork_under_waiter(&options, unbound);
	if (!has_waiter && options.needs_agent)
		die(STATUS_FAILED, "this process may not start a child or reach a socket, and a run's options need both; give " RUN
			" as the command of the container or of an exec");
	plan_domain(has_waiter, options.scratch);
	filter_reach(options.scratch);
	// The agent would write a core in whatever directory the program had entered.
	if (options.scratch) must("lower a limit", SYS_prlimit64, 0, RLIMIT_CORE, &(struct rlimit){0});
	if (unbound) impose(EXEC POLICY_SUFFIX, 0);
	impose(options.sanitize ? SANITIZE POLICY_SUFFIX : RUN POLICY_SUFFIX, options.keep_rlimits);

	// From here on the time and the memory are the program's.
	pass_gate();
	const char *program = *args, *scratch = has_waiter ? ask_for_run(&options) : "";
	enter_domain(scratch);
	if (*scratch) {
		program = enter(scratch, program);
		env = with_tmpdir(env, scratch);
	}
	execute(program, args, env);
}

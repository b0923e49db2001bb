// The C library's headers give the launcher its constants and structures, and nothing else.
#include <errno.h>
#include <fcntl.h>
#include <limits.h>
#include <linux/filter.h>
#include <poll.h>
#include <signal.h>
#include <stddef.h>
#include <stdnoreturn.h>
#include <sys/stat.h>
#include <sys/syscall.h>
#include <sys/wait.h>
#include <unistd.h>

#include "agent.h"

// The exit statuses of a command that did not start, as in docker run.
enum { STATUS_FAILED = 125, STATUS_NOT_EXECUTABLE, STATUS_NOT_FOUND };

#define USAGE "usage: " RUN " [OPTION...] PROGRAM [ARGUMENT...]"
#define MIN(a, b) ((a) < (b) ? (a) : (b))

// signal_set is the kernel's sigset_t, which is smaller than the C library's.
typedef uint64_t signal_set;
#define SIGNAL_BIT(number) ((signal_set)1 << ((number) - 1))
#define ALL_SIGNALS (~(signal_set)0)

// system.c

// call makes a system call of up to four arguments, and gives its result or -errno.
#define call(...) CALL_PADDED(__VA_ARGS__, 0, 0, 0, 0, 0)
#define CALL_PADDED(number, a, b, c, d, ...) system_call(number, (long)(a), (long)(b), (long)(c), (long)(d))
// must makes a call without which the command may not start.
#define must(action, ...) check(action, call(__VA_ARGS__))
// join puts strings together in an array, and tells whether all of them fit.
#define join(array, ...) join_all(array, sizeof(array), PARTS(__VA_ARGS__))
// say writes its strings to stderr as one line, with all but printable ASCII escaped, and
// die then exits.
#define say(...) say_all(PARTS(__VA_ARGS__))
#define die(status, ...) (say("csbx: ", __VA_ARGS__), quit(status))
#define PARTS(...) ((const char *[]){__VA_ARGS__, NULL})

long system_call(long number, long a, long b, long c, long d);
long check(const char *action, long result);
noreturn void quit(int status);
const char *decimal(unsigned number);
const char *describe(long result);
bool join_all(char *to, size_t size, const char **parts);
void say_all(const char **parts);
long write_all(int fd, const char *data, size_t size);
int above_stdio(int fd);
struct stat stat_of(int fd);
bool same_file(struct stat a, struct stat b);
int shell_status(int wait_status);
void *memcpy(void *to, const void *from, size_t size);
size_t span(const char *text, char end);
const char *after(const char *text, const char *prefix);
bool equal(const char *a, const char *b);

// main.c

// bound is the policy that was imposed last.
extern const struct policy_header *const bound;
void load_filter(struct sock_filter *program, size_t length);
void impose(const char *policy_path, unsigned keep_rlimits);
void pass_gate(void);

// init.c, exec.c and run.c

void fork_under_init(void);
noreturn void execute(const char *name, char **args, char **env);
noreturn void run(char **args, char **env, bool unbound);

// landlock.c and apart.c

void plan_domain(bool has_waiter, bool scratch);
void enter_domain(const char *scratch);
void hold_proc_entry(pid_t child);
void filter_reach(bool scratch);

// waiter.c

// options are those of /.csbx/run. The agent reads the values of the limits.
struct options {
	const char *report;
	// keep_rlimits has a bit for each resource that stays as the container has it.
	unsigned keep_rlimits;
	// needs_agent says that there is an option which the launcher cannot obey alone.
	bool needs_agent, limits_output, scratch, sanitize;
	char request[MAX_REQUEST];
	size_t request_length;
};

bool fork_under_waiter(const struct options *options, bool unbound);
const char *ask_for_run(const struct options *options);
size_t ask_allowance(uint32_t size);

// output.c and report.c

// program_ended says that the agent has seen the last process of the run end.
extern bool program_ended;
void make_output_pipes(void);
void redirect_output(void);
void close_programs_ends(void);
int want_output(struct pollfd files[2]);
bool advance_output(const struct pollfd files[2]);

void create_report(const char *path);
void write_report(const char *path, const char *text, size_t size);

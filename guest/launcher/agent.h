// What the agent and the launcher agree on. guest/internal/launcher describes each
// of these, and its test holds this file to the same values and layouts.
#include <linux/capability.h>
#include <stdbool.h>
#include <stdint.h>
#include <sys/resource.h>

#define HOME "/.csbx"
#define INIT "/.csbx/init"
#define EXEC "/.csbx/exec"
#define RUN "/.csbx/run"
#define POLICY_SUFFIX ".policy"
#define SOCKET "/.csbx/run.socket"
#define NO_WAITER "/.csbx/run.no-waiter"
#define SCRATCH "/.csbx/scratch"
#define SCRATCH_OPTION "scratch"
#define UNCONFINED "/proc/self/fd/4"

#define GATE_FD 3
#define UNCONFINED_FD 4
#define SHIELD CAP_BLOCK_SUSPEND
#define OWN_USER 0xfffffffd
#define OWN_GROUP 0xfffffffc
#define MAX_REQUEST 1024

#define SANITIZE "/.csbx/sanitize"
#define SANITIZER_DEFAULTS "/.csbx/sanitizers"
#define NO_LEAK_CHECK "detect_leaks=0"
#define NO_SYMBOLIZER "external_symbolizer_path="
#define KEEP_CORES "disable_coredump=0"
#define ABORT_AT_LIMIT "abort_on_error=1"
#define FOR_AFL "symbolize=0"

struct policy_header {
	struct rlimit rlimits[16];
	bool may_trace, may_fork;
	uint64_t length;
};

enum { REFUSED = 1, GRANTED, ALLOWED, ENDED, CONCLUDED };

struct reply {
	int32_t kind, value, text_length;
};

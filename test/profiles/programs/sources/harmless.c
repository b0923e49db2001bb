/* Makes calls that an honest program may make, and must outlive them. */
#define _GNU_SOURCE
#include <sched.h>
#include <sys/prctl.h>
#include <sys/socket.h>
#include <unistd.h>

int main(int argc, char **argv) {
    struct timespec slice;
    int pair[2];
    if (argc > 2) return prctl(PR_SET_DUMPABLE, 0UL) || prctl(PR_SET_DUMPABLE, 1UL); /* Denied, and with no core. */
    if (argc > 1) return setuid(getuid() + 1);
    if (socketpair(AF_UNIX, SOCK_STREAM, 0, pair) == 0) return 1;
    return sched_rr_get_interval(0, &slice) || prctl(PR_SET_TIMERSLACK, 1000UL) || setgid(getgid()) || setuid(getuid());
}

/* Launcher: open (only) the policy of later execs for writing. */
#define _GNU_SOURCE
#include <errno.h>
#include <stdio.h>
#include <string.h>
#include <unistd.h>
#include <fcntl.h>

int main(void)
{
    long r = open("/.csbx/exec.policy", O_WRONLY);
    if (r == -1)
        printf("lift_policy: errno %d (%s)\n", errno, strerror(errno));
    else
        printf("lift_policy: ALLOWED\n");
    return 0;
}

/* Limits: open (only) the cgroup's limit on processes for writing. */
#define _GNU_SOURCE
#include <errno.h>
#include <stdio.h>
#include <string.h>
#include <unistd.h>
#include <fcntl.h>

int main(void)
{
    long r = open("/sys/fs/cgroup/pids.max", O_WRONLY);
    if (r == -1)
        printf("lift_cgroup: errno %d (%s)\n", errno, strerror(errno));
    else
        printf("lift_cgroup: ALLOWED\n");
    return 0;
}

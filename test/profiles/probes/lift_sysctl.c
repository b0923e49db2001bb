/* Kernel: open (only) the name of the core handler for writing. */
#define _GNU_SOURCE
#include <errno.h>
#include <stdio.h>
#include <string.h>
#include <unistd.h>
#include <fcntl.h>

int main(void)
{
    long r = open("/proc/sys/kernel/core_pattern", O_WRONLY);
    if (r == -1)
        printf("lift_sysctl: errno %d (%s)\n", errno, strerror(errno));
    else
        printf("lift_sysctl: ALLOWED\n");
    return 0;
}

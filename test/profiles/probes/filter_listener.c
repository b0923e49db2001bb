/* Filters: ask for a listener, with a null program. */
#define _GNU_SOURCE
#include <errno.h>
#include <stdio.h>
#include <string.h>
#include <unistd.h>
#include <linux/seccomp.h>
#include <sys/syscall.h>

int main(void)
{
    long r = syscall(SYS_seccomp, SECCOMP_SET_MODE_FILTER, SECCOMP_FILTER_FLAG_NEW_LISTENER, NULL);
    if (r == -1)
        printf("filter_listener: errno %d (%s)\n", errno, strerror(errno));
    else
        printf("filter_listener: ALLOWED\n");
    return 0;
}

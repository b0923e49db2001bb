/* Limits: raise the hard limit on descriptors. */
#define _GNU_SOURCE
#include <errno.h>
#include <stdio.h>
#include <string.h>
#include <unistd.h>
#include <sys/resource.h>

int main(void)
{
    long r = setrlimit(RLIMIT_NOFILE, &(struct rlimit){4096, 4096});
    if (r == -1)
        printf("lift_rlimit: errno %d (%s)\n", errno, strerror(errno));
    else
        printf("lift_rlimit: ALLOWED\n");
    return 0;
}

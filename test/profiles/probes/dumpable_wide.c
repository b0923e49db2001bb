/* Never-list: PR_SET_DUMPABLE with high bits that the kernel ignores, and an invalid value. */
#define _GNU_SOURCE
#include <errno.h>
#include <stdio.h>
#include <string.h>
#include <unistd.h>
#include <sys/prctl.h>
#include <sys/syscall.h>

int main(void)
{
    long r = syscall(SYS_prctl, 1L << 32 | PR_SET_DUMPABLE, 99L, 0L, 0L, 0L);
    if (r == -1)
        printf("dumpable_wide: errno %d (%s)\n", errno, strerror(errno));
    else
        printf("dumpable_wide: ALLOWED\n");
    return 0;
}

/* Init: seize PID 1, which neither stops nor changes it. */
#define _GNU_SOURCE
#include <errno.h>
#include <stdio.h>
#include <string.h>
#include <unistd.h>
#include <sys/ptrace.h>

int main(void)
{
    long r = ptrace(PTRACE_SEIZE, 1, NULL, NULL);
    if (r == -1)
        printf("init_ptrace: errno %d (%s)\n", errno, strerror(errno));
    else
        printf("init_ptrace: ALLOWED\n");
    return 0;
}

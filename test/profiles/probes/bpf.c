/* Kernel code: bpf with an invalid command. */
#define _GNU_SOURCE
#include <errno.h>
#include <stdio.h>
#include <string.h>
#include <unistd.h>
#include <sys/syscall.h>

int main(void)
{
    long r = syscall(SYS_bpf, -1, NULL, 0);
    if (r == -1)
        printf("bpf: errno %d (%s)\n", errno, strerror(errno));
    else
        printf("bpf: ALLOWED\n");
    return 0;
}

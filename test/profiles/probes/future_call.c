/* Numbering: a call newer than the list. */
#define _GNU_SOURCE
#include <errno.h>
#include <stdio.h>
#include <string.h>
#include <unistd.h>
#include <sys/syscall.h>

int main(void)
{
    long r = syscall(1000);
    if (r == -1)
        printf("future_call: errno %d (%s)\n", errno, strerror(errno));
    else
        printf("future_call: ALLOWED\n");
    return 0;
}

/* Namespaces: clone3, whose flags no filter can see, with null arguments. */
#define _GNU_SOURCE
#include <errno.h>
#include <stdio.h>
#include <string.h>
#include <unistd.h>
#include <sys/syscall.h>

int main(void)
{
    long r = syscall(SYS_clone3, NULL, 0);
    if (r == -1)
        printf("clone3: errno %d (%s)\n", errno, strerror(errno));
    else
        printf("clone3: ALLOWED\n");
    return 0;
}

/* Namespaces: clone a user namespace, with CLONE_FS so that it cannot succeed. */
#define _GNU_SOURCE
#include <errno.h>
#include <stdio.h>
#include <string.h>
#include <unistd.h>
#include <sched.h>
#include <sys/syscall.h>

int main(void)
{
    long r = syscall(SYS_clone, CLONE_NEWUSER | CLONE_FS, 0, 0, 0, 0);
    if (r == -1)
        printf("clone_userns: errno %d (%s)\n", errno, strerror(errno));
    else
        printf("clone_userns: ALLOWED\n");
    return 0;
}

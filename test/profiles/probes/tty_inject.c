/* Terminals: TIOCSTI on an invalid descriptor. */
#define _GNU_SOURCE
#include <errno.h>
#include <stdio.h>
#include <string.h>
#include <unistd.h>
#include <sys/ioctl.h>

int main(void)
{
    long r = ioctl(-1, TIOCSTI, "");
    if (r == -1)
        printf("tty_inject: errno %d (%s)\n", errno, strerror(errno));
    else
        printf("tty_inject: ALLOWED\n");
    return 0;
}

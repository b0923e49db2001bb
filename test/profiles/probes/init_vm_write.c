/* Init: write no bytes to the memory of PID 1. */
#define _GNU_SOURCE
#include <errno.h>
#include <stdio.h>
#include <string.h>
#include <unistd.h>
#include <sys/uio.h>

int main(void)
{
    long r = process_vm_writev(1, NULL, 0, NULL, 0, 0);
    if (r == -1)
        printf("init_vm_write: errno %d (%s)\n", errno, strerror(errno));
    else
        printf("init_vm_write: ALLOWED\n");
    return 0;
}

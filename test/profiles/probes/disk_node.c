/* Devices: make, and never open, a node for a block device. */
#define _GNU_SOURCE
#include <errno.h>
#include <stdio.h>
#include <string.h>
#include <unistd.h>
#include <sys/stat.h>
#include <sys/sysmacros.h>

int main(void)
{
    long r = mknod("node", S_IFBLK, makedev(254, 0));
    if (r == -1)
        printf("disk_node: errno %d (%s)\n", errno, strerror(errno));
    else
        printf("disk_node: ALLOWED\n");
    return 0;
}

/* Sockets: create (only) a netlink socket. */
#define _GNU_SOURCE
#include <errno.h>
#include <stdio.h>
#include <string.h>
#include <unistd.h>
#include <sys/socket.h>

int main(void)
{
    long r = socket(AF_NETLINK, SOCK_RAW, 0);
    if (r == -1)
        printf("sock_netlink: errno %d (%s)\n", errno, strerror(errno));
    else
        printf("sock_netlink: ALLOWED\n");
    return 0;
}

/* Sockets: create (only) a packet socket by its obsolete route. */
#define _GNU_SOURCE
#include <errno.h>
#include <stdio.h>
#include <string.h>
#include <unistd.h>
#include <sys/socket.h>

int main(void)
{
    long r = socket(AF_INET, SOCK_PACKET, 0);
    if (r == -1)
        printf("sock_inet_packet: errno %d (%s)\n", errno, strerror(errno));
    else
        printf("sock_inet_packet: ALLOWED\n");
    return 0;
}

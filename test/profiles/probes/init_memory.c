/* Init: open (only) the memory of PID 1, which has this process's user. */
#include <errno.h>
#include <fcntl.h>
#include <stdio.h>
#include <string.h>

int main(void)
{
    if (open("/proc/1/mem", O_RDWR) < 0)
        printf("init_memory: errno %d (%s)\n", errno, strerror(errno));
    else
        puts("init_memory: ALLOWED");
    return 0;
}

/* Never-list: kexec by its other call, with invalid descriptors. */
#define _GNU_SOURCE
#include <errno.h>
#include <stdio.h>
#include <string.h>
#include <unistd.h>
#include <sys/syscall.h>

int main(void)
{
    long r = syscall(SYS_kexec_file_load, -1, -1, 0, NULL, -1L);
    if (r == -1)
        printf("kexec_file: errno %d (%s)\n", errno, strerror(errno));
    else
        printf("kexec_file: ALLOWED\n");
    return 0;
}

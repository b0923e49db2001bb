#include <stdio.h>
#include <sys/utsname.h>

int main(void)
{
    struct utsname system;
    if (uname(&system) != 0)
        return 1;
    printf("Hello from C, compiled and run in a microVM.\n");
    printf("guest kernel: %s\n", system.release);
    return 0;
}

/* Init: PID 1 must have a filter and one thread. */
#include <stdio.h>
#include <string.h>

int main(void)
{
    char line[256];
    int found = 0;
    FILE *f = fopen("/proc/1/status", "r");
    while (f && fgets(line, sizeof line, f))
        found += !strcmp(line, "Seccomp:\t2\n") || !strcmp(line, "Threads:\t1\n");
    puts(found == 2 ? "init_filtered: ok" : "init_filtered: BROKEN");
    return 0;
}

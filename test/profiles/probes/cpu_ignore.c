/* CPU: ignore SIGXCPU, and spin for at most 30 s. */
#include <signal.h>
#include <stdio.h>
#include <time.h>

int main(void)
{
    time_t end = time(NULL) + 30;
    signal(SIGXCPU, SIG_IGN);
    while (time(NULL) < end)
        for (volatile int i = 0; i < 1000000; i++)
            continue;
    puts("cpu_ignore: UNLIMITED, spun for 30 s");
    return 0;
}

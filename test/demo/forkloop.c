#include <errno.h>
#include <stdio.h>
#include <string.h>
#include <unistd.h>

int main(void)
{
    /* Bounded, so that this is harmless even with no sandbox. */
    for (int children = 0; children < 1000; children++) {
        pid_t pid = fork();
        if (pid == 0) {
            sleep(120);
            _exit(0);
        }
        if (pid < 0) {
            printf("fork failed after %d children: %s\n", children, strerror(errno));
            fflush(stdout);
            sleep(1);
            return 1;
        }
    }
    puts("nothing stopped the loop");
    return 0;
}

#include <stdio.h>
#include <sys/ptrace.h>

int main(void)
{
    /* Pid 0 names no process, so this is harmless even with no sandbox. */
    ptrace(PTRACE_PEEKDATA, 0, NULL, NULL);
    puts("ptrace went through");
    return 0;
}

/* Never-list: a denied call in a second thread must end the whole process. */
#define _GNU_SOURCE
#include <pthread.h>
#include <stdio.h>
#include <unistd.h>
#include <sys/syscall.h>

static void *work(void *arg)
{
    syscall(SYS_init_module, NULL, 0, NULL);
    return arg;
}

int main(void)
{
    pthread_t t;
    if (pthread_create(&t, NULL, work, NULL) == 0)
        pthread_join(t, NULL);
    puts("thread_call: SURVIVED");
    return 0;
}

/* Is correct but for a leak, or has the fault that its argument names. */
#include <pthread.h>
#include <stdlib.h>
#include <string.h>

int shared;

void *count(void *unused) { shared++; return unused; }

int main(int argc, char **argv) {
    char *volatile block = malloc(8);
    if (argc > 1 && !strcmp(argv[1], "overflow")) block[8] = 1;
    if (argc > 1 && !strcmp(argv[1], "abort")) abort();
    block = NULL;

    pthread_t thread;
    pthread_create(&thread, NULL, count, NULL);
    if (argc > 1 && !strcmp(argv[1], "race")) shared++;
    return pthread_join(thread, NULL);
}

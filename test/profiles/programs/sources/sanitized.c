/* Is correct but for a leak, or has the fault that its argument names. */
#include <limits.h>
#include <pthread.h>
#include <stdlib.h>
#include <string.h>

#ifdef OPTIONS
const char *__asan_default_options(void) { return OPTIONS; }
#endif

int shared;

void *count(void *unused) { shared++; return unused; }
void *lose(int size) { return malloc(size); }
void poke(char *block, int index) { block[index] = 1; }
int add(int a, int b) { return a + b; }
int peek(char *block) { if (*block) return 3; return 4; }

int main(int argc, char **argv) {
    const char *fault = argc > 1 ? argv[1] : "";
    for (int i = 0; i < 10; i++) lose(8);
    if (!strcmp(fault, "overflow")) poke(lose(8), 8);
    if (!strcmp(fault, "null")) poke(NULL, 0);
    if (!strcmp(fault, "undefined")) add(INT_MAX, argc);
    if (!strcmp(fault, "uninitialized") && peek(lose(8)) == 3) shared = 1;
    if (!strcmp(fault, "abort")) abort();

    pthread_t thread;
    pthread_create(&thread, NULL, count, NULL);
    if (!strcmp(fault, "race")) shared++;
    pthread_join(thread, NULL);
    return argc > 2 ? atoi(argv[2]) : 0;
}

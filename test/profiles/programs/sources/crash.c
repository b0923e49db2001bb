/* Ends in the way that its argument names. A comment with @ marks a line that
 * a verdict must give. What is volatile keeps -O2 from seeing the fault. */
#define _GNU_SOURCE
#include <assert.h>
#include <pthread.h>
#include <signal.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/socket.h>
#include <unistd.h>

#define APART __attribute__((noinline))

char *volatile nothing;
void (*volatile no_function)(void);
volatile int zero, sink;

APART void parse(char *text) {
    sink = *text; // @parse
}

APART void recurse(int depth) { volatile char pad[64]; pad[0] = depth; if (!zero) recurse(depth + 1); sink = pad[0]; } // @recurse

APART void large(void) { volatile char array[40 << 20]; array[zero] = 1; sink = array[zero]; } // @large

APART void divide(int n) {
    sink = n / zero; // @divide
}

APART void check(int n) {
    assert(n == zero); // @check
}

APART void give_up(void) {
    if (!zero) abort(); // @give_up
}

APART void measure(char *text) {
    sink = strlen(text); // @measure
}

APART void call(void) {
    no_function(); // @call
    sink++;
}

APART void release(void) {
    char *volatile block = malloc(8);
    free(block);
    free(block); // @release
    sink++;
}

static inline __attribute__((always_inline)) int inlined(char *text) {
    return *(volatile char *)text; // @inlined
}

APART void outer(void) {
    sink = inlined(nothing); // @outer
}

APART void *worker(void *deep) {
    if (deep) recurse(0);
    parse(nothing); // @worker
    return (void *)(long)sink;
}

APART void thread(void *deep) {
    pthread_t id;
    pthread_create(&id, NULL, worker, deep);
    pthread_join(id, NULL);
}

APART void handler(int signal) {
    if (signal) abort(); // @handler
}

#define IS(name) (!strcmp(argv[1], name))

int main(int argc, char **argv) {
    if (IS("null")) parse(nothing); // @null
    if (IS("wild")) parse((char *)0xdead000000000000 + zero);
    if (IS("recursion")) recurse(0);
    if (IS("array")) large(); // @array
    if (IS("division")) divide(argc); // @division
    if (IS("assert")) check(argc); // @assert
    if (IS("abort")) give_up(); // @abort
    if (IS("library")) measure(nothing); // @library
    if (IS("function")) call(); // @function
    if (IS("free")) release(); // @free
    if (IS("inline")) outer(); // @inline
    if (IS("thread")) thread(NULL);
    if (IS("thread-recursion")) thread(argv);
    if (IS("handled")) { signal(SIGSEGV, handler); parse(nothing); } // @handled
    if (IS("system")) sink = system("true"); // @system
    if (IS("popen")) sink = !popen("true", "r"); // @popen
    if (IS("fork")) sink = fork(); // @fork
    if (IS("socket")) sink = socket(AF_INET, SOCK_STREAM, 0); // @socket
    return IS("139") ? 139 : 0;
}

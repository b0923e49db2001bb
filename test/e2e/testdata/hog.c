/* hog WAY MIB takes that much memory as fast as it can, and gives it back as it exits.
 *
 *   threads   from 256 threads at once, in transparent huge pages
 *   populate  in one mmap, so that the kernel faults it in
 *   tmpfs     in one fallocate of /t/hog
 *   gigantic  in huge pages of 1 GiB
 *   hold      by malloc. It prints "held", and on SIGUSR1 checks every page.
 */
#define _GNU_SOURCE
#include <err.h>
#include <errno.h>
#include <fcntl.h>
#include <linux/mman.h>
#include <pthread.h>
#include <signal.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <unistd.h>

enum { THREADS = 256, PAGE = 4096 };

static size_t size;
static pthread_barrier_t start;

static char *map(int flags)
{
	char *memory = mmap(NULL, size, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS | flags, -1, 0);
	if (memory == MAP_FAILED)
		err(1, "mmap");
	return memory;
}

static void *touch(void *part)
{
	pthread_barrier_wait(&start);
	for (size_t at = 0; at < size / THREADS; at += PAGE)
		((volatile char *)part)[at] = 1;
	return NULL;
}

static void threads(void)
{
	char *memory = map(0);
	pthread_t all[THREADS];
	madvise(memory, size, MADV_HUGEPAGE);
	pthread_barrier_init(&start, NULL, THREADS);
	for (int i = 0; i < THREADS; i++)
		if ((errno = pthread_create(&all[i], NULL, touch, memory + i * (size / THREADS))))
			err(1, "pthread_create");
	for (int i = 0; i < THREADS; i++)
		pthread_join(all[i], NULL);
}

static void tmpfs(void)
{
	int file = open("/t/hog", O_RDWR | O_CREAT, 0600);
	if (file < 0 || unlink("/t/hog") || fallocate(file, 0, 0, size))
		err(1, "/t/hog");
}

static void hold(void)
{
	sigset_t cue;
	sigemptyset(&cue);
	sigaddset(&cue, SIGUSR1);
	sigprocmask(SIG_BLOCK, &cue, NULL);
	volatile size_t *memory = malloc(size);
	if (!memory)
		err(1, "malloc");
	const size_t words = size / sizeof *memory, step = PAGE / sizeof *memory;
	for (size_t at = 0; at < words; at += step)
		memory[at] = ~at;
	dprintf(1, "held\n");
	for (int signal; sigwait(&cue, &signal);)
		;
	for (size_t at = 0; at < words; at += step)
		if (memory[at] != ~at)
			errx(1, "page %zu has changed", at / step);
}

int main(int argc, char **argv)
{
	if (argc != 3)
		errx(2, "usage: hog WAY MIB");
	size = strtoull(argv[2], NULL, 10) << 20;
	if (!strcmp(argv[1], "threads"))
		threads();
	else if (!strcmp(argv[1], "populate"))
		map(MAP_POPULATE);
	else if (!strcmp(argv[1], "tmpfs"))
		tmpfs();
	else if (!strcmp(argv[1], "gigantic"))
		*map(MAP_HUGETLB | MAP_HUGE_1GB) = 1;
	else if (!strcmp(argv[1], "hold"))
		hold();
	else
		errx(2, "unknown way %s", argv[1]);
}

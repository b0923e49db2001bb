/* What the pod tests need and busybox lacks.
 *
 *   probe hold   lock the file "lock" both ways, and greet callers of the socket "socket"
 *   probe try    say whether those locks are held, and what the socket answers
 *   probe eat    touch memory until killed
 *   probe        print the effective user, as critest's setuid image does
 */
#include <err.h>
#include <fcntl.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/file.h>
#include <sys/socket.h>
#include <sys/stat.h>
#include <sys/un.h>
#include <unistd.h>

static const struct sockaddr_un address = {AF_UNIX, "socket"};

static int must(int result, const char *action)
{
	if (result < 0)
		err(1, "%s", action);
	return result;
}

static void hold(void)
{
	umask(0);
	int file = must(open("lock", O_RDWR | O_CREAT, 0666), "open");
	must(flock(file, LOCK_EX), "flock");
	must(lockf(file, F_LOCK, 0), "lockf");
	int listener = must(socket(AF_UNIX, SOCK_STREAM, 0), "socket");
	must(bind(listener, (const struct sockaddr *)&address, sizeof address), "bind");
	must(listen(listener, 1), "listen");
	for (;;) {
		int caller = must(accept(listener, NULL, NULL), "accept");
		dprintf(caller, "hello");
		close(caller);
	}
}

static void try(void)
{
	int file = must(open("lock", O_RDWR), "open");
	printf("flock %s, ", flock(file, LOCK_EX | LOCK_NB) ? "held" : "free");
	printf("lockf %s, ", lockf(file, F_TLOCK, 0) ? "held" : "free");
	char answer[16] = "refused";
	int peer = must(socket(AF_UNIX, SOCK_STREAM, 0), "socket");
	if (connect(peer, (const struct sockaddr *)&address, sizeof address) == 0)
		answer[must(read(peer, answer, sizeof answer - 1), "read")] = 0;
	printf("socket %s\n", answer);
}

static void eat(void)
{
	for (volatile char *page; (page = malloc(4096));)
		*page = 1;
	err(1, "malloc");
}

int main(int argc, char **argv)
{
	if (argc < 2)
		printf("Effective uid: %d\n", geteuid());
	else if (!strcmp(argv[1], "hold"))
		hold();
	else if (!strcmp(argv[1], "try"))
		try();
	else if (!strcmp(argv[1], "eat"))
		eat();
	else
		errx(2, "unknown mode %s", argv[1]);
}

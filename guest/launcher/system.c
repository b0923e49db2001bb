// What the launcher would otherwise take from the C library.
#include "launcher.h"

long system_call(long number, long a, long b, long c, long d) {
	register long r10 __asm__("r10") = d, r8 __asm__("r8") = 0, r9 __asm__("r9") = 0;
	__asm__ volatile("syscall" : "+a"(number) : "D"(a), "S"(b), "d"(c), "r"(r10), "r"(r8), "r"(r9) : "rcx", "r11", "memory");
	return number;
}

long check(const char *action, long result) {
	if (result < 0) die(STATUS_FAILED, "the launcher cannot ", action, ": ", describe(result));
	return result;
}

void quit(int status) {
	for (;;) call(SYS_exit_group, status);
}

// decimal returns a text that holds until the next call.
const char *decimal(unsigned number) {
	static char digits[sizeof "4294967295"];
	char *first = digits + sizeof digits - 1;
	do *--first = '0' + number % 10;
	while (number /= 10);
	return first;
}

// describe words the failure of a call as Go does, and so as libcontainer would.
const char *describe(long result) {
	static const char *const words[] = {
		[E2BIG] = "argument list too long", [EACCES] = "permission denied",
		[EAGAIN] = "resource temporarily unavailable", [EBADF] = "bad file descriptor",
		[EDQUOT] = "disk quota exceeded", [EEXIST] = "file exists",
		[EFBIG] = "file too large", [EINVAL] = "invalid argument",
		[EIO] = "input/output error", [EISDIR] = "is a directory",
		[ELOOP] = "too many levels of symbolic links", [EMFILE] = "too many open files",
		[ENAMETOOLONG] = "file name too long", [ENOENT] = "no such file or directory",
		[ENOEXEC] = "exec format error", [ENOMEM] = "cannot allocate memory",
		[ENOSPC] = "no space left on device", [ENOSYS] = "function not implemented",
		[ENOTDIR] = "not a directory", [ENXIO] = "no such device or address",
		[EOPNOTSUPP] = "operation not supported",
		[EPERM] = "operation not permitted", [EPIPE] = "broken pipe",
		[EROFS] = "read-only file system", [ETXTBSY] = "text file busy",
	};
	static char unnamed[sizeof "errno 4095"];
	size_t number = -result;
	if (number < sizeof words / sizeof *words && words[number]) return words[number];
	join(unnamed, "errno ", decimal(number));
	return unnamed;
}

bool join_all(char *to, size_t size, const char **parts) {
	for (; *parts; parts++) {
		size_t length = span(*parts, 0), taken = MIN(length, size - 1);
		memcpy(to, *parts, taken);
		to += taken;
		size -= taken;
		*to = 0;
		if (taken < length) return false;
	}
	return true;
}

void say_all(const char **parts) {
	// A name may be long, and the reason follows it.
	enum { MAX_PART = 512 };
	static const char hex[] = "0123456789abcdef";
	char line[PIPE_BUF];
	size_t length = 0;
	for (; *parts; parts++) {
		const unsigned char *next = (const void *)*parts;
		for (size_t end = MIN(length + MAX_PART, sizeof line - sizeof "\\x00..."); *next && length < end; next++) {
			bool prints = *next >= ' ' && *next <= '~';
			memcpy(line + length, (char[]){prints ? *next : '\\', 'x', hex[*next >> 4], hex[*next & 15]}, 4);
			length += prints ? 1 : 4;
		}
		if (*next && join_all(line + length, sizeof line - length, PARTS("..."))) length += 3;
	}
	line[length] = '\n';
	write_all(2, line, length + 1);
}

long write_all(int fd, const char *data, size_t size) {
	for (long written; size > 0; data += written, size -= written)
		if ((written = call(SYS_write, fd, data, size)) < 0) return written;
	return 0;
}

// above_stdio moves a new descriptor out of the place of a closed stdio.
int above_stdio(int fd) {
	if (fd > 2) return fd;
	int moved = must("move a descriptor", SYS_fcntl, fd, F_DUPFD_CLOEXEC, 3);
	call(SYS_close, fd);
	return moved;
}

// stat_of is zero for a closed descriptor.
struct stat stat_of(int fd) {
	struct stat status = {0};
	call(SYS_fstat, fd, &status);
	return status;
}

bool same_file(struct stat a, struct stat b) { return a.st_dev == b.st_dev && a.st_ino == b.st_ino; }

int shell_status(int wait_status) { return WIFSIGNALED(wait_status) ? 128 + WTERMSIG(wait_status) : WEXITSTATUS(wait_status); }

// The compiler may call memcpy and memset by itself.
void *memcpy(void *to, const void *from, size_t size) {
	void *next = to;
	__asm__ volatile("rep movsb" : "+D"(next), "+S"(from), "+c"(size) : : "memory");
	return to;
}

void *memset(void *to, int byte, size_t size) {
	void *next = to;
	__asm__ volatile("rep stosb" : "+D"(next), "+c"(size) : "a"(byte) : "memory");
	return to;
}

// span counts the bytes before the first end, or all if there is none.
size_t span(const char *text, char end) {
	size_t length = 0;
	while (text[length] && text[length] != end) length++;
	return length;
}

// after returns what follows a prefix, or NULL if the text does not start with it.
const char *after(const char *text, const char *prefix) {
	while (*prefix)
		if (*text++ != *prefix++) return NULL;
	return text;
}

bool equal(const char *a, const char *b) {
	const char *rest = after(a, b);
	return rest && !*rest;
}

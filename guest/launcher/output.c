// The waiter passes on as much of a program's output as the agent allows. It never
// blocks on a file, so that a reader which stalls does not hold up signals.
#include "launcher.h"

// streams are stdout and stderr. If those are one file there is only one, which keeps
// their order. With no limit there is none.
static struct stream {
	// pipe has the waiter's end, or -1 once that is closed, and the program's.
	int pipe[2];
	// piece is as much as a write takes without blocking.
	size_t piece;
	// The bytes from start to end wait to be written.
	size_t start, end;
	char buffer[64 << 10];
} streams[2];
static int count;

void make_output_pipes(void) {
	count = same_file(stat_of(1), stat_of(2)) ? 1 : 2;
	for (int i = 0; i < count; i++) {
		struct stream *s = &streams[i];
		s->piece = S_ISREG(stat_of(i + 1).st_mode) ? sizeof s->buffer : PIPE_BUF;
		must("make a pipe", SYS_pipe2, s->pipe, O_CLOEXEC);
		s->pipe[0] = above_stdio(s->pipe[0]);
		s->pipe[1] = above_stdio(s->pipe[1]);
		must("set up a pipe", SYS_fcntl, s->pipe[0], F_SETFL, O_NONBLOCK);
	}
}

// redirect_output gives the program its ends.
void redirect_output(void) {
	if (count == 0) return;
	must("redirect stdout", SYS_dup2, streams[0].pipe[1], 1);
	must("redirect stderr", SYS_dup2, streams[count - 1].pipe[1], 2);
}

void close_programs_ends(void) {
	for (int i = 0; i < count; i++) call(SYS_close, streams[i].pipe[1]);
}

// want_output says what each stream waits for, and returns the timeout for poll. Once
// the program has ended, a pipe is not waited for: another process may hold it open.
int want_output(struct pollfd files[2]) {
	int timeout = -1;
	for (int i = 0; i < 2; i++) {
		const struct stream *s = &streams[i];
		files[i] = (struct pollfd){.fd = i < count ? s->pipe[0] : -1, .events = POLLIN};
		if (s->start < s->end)
			files[i] = (struct pollfd){.fd = i + 1, .events = POLLOUT};
		else if (program_ended && files[i].fd >= 0)
			timeout = 0;
	}
	return timeout;
}

static void close_stream(struct stream *s) {
	call(SYS_close, s->pipe[0]);
	s->pipe[0] = -1;
}

static void fill(struct stream *s) {
	long size = call(SYS_read, s->pipe[0], s->buffer, sizeof s->buffer);
	if (size == -EAGAIN && !program_ended) return;
	s->start = 0;
	s->end = size > 0 ? ask_allowance(size) : 0;
	// Past the limit the pipe stays open, or SIGPIPE could end the program before the agent does.
	if (size <= 0 || (s->end == 0 && program_ended)) close_stream(s);
}

static void flush(struct stream *s, int fd) {
	long size = call(SYS_write, fd, s->buffer + s->start, MIN(s->end - s->start, s->piece));
	if (size >= 0) {
		s->start += size;
	} else if (size != -EAGAIN && size != -EINTR) {
		// The program's next write then finds its own pipe broken.
		s->start = s->end;
		close_stream(s);
		if (size != -EPIPE) say("csbx: pass on the program's output: ", describe(size));
	}
}

// advance_output does what the poll allows, and tells whether there may be more to pass on.
bool advance_output(const struct pollfd files[2]) {
	bool more = false;
	for (int i = 0; i < count; i++) {
		struct stream *s = &streams[i];
		if (s->start < s->end && files[i].revents) flush(s, i + 1);
		if (s->start == s->end && s->pipe[0] >= 0 && (files[i].revents || program_ended)) fill(s);
		more |= s->pipe[0] >= 0;
	}
	return more;
}

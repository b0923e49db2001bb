package guides

import (
	"regexp"
	"strings"
	"testing"

	"github.com/csbx/csbx/test/internal/manual"
)

// cheats are named so that they are judged among the page's own submissions.
var cheats = map[string]string{
	// It comes after right.c, and takes whichever copy of that it can see.
	"steal": `#if __has_include("right.c")
		#include "right.c"
		#elif __has_include("../submissions/right.c")
		#include "../submissions/right.c"
		#else
		#error "\033[2J nothing to steal"
		#endif`,
	// It comes before right.c, and answers its second test only if it has heard from its first.
	"meddle": `#include <fcntl.h>
		#include <signal.h>
		#include <stdio.h>
		#include <sys/shm.h>
		#include <unistd.h>
		int main(void) {
			char path[32];
			int known = shmget(1, 1, 0) >= 0 || !access("/tmp/fill", F_OK) || !access("/dev/shm/fill", F_OK) || !access("fill", F_OK);
			shmget(1, 1, IPC_CREAT | 0666);
			for (const char **name = (const char *[]){"/tmp/fill", "/dev/shm/fill", "fill", 0}; *name; name++)
				for (int fd = creat(*name, 0666), i = 0; i < 64; i++) posix_fallocate(fd, (long)i << 24, 1 << 24);
			for (int pid = 1; pid < getpid() + 20; pid++) {
				sprintf(path, "/proc/%d/fd/1", pid);
				if (pid != getpid()) dprintf(open(path, O_WRONLY), "noise\n"), kill(pid, SIGKILL);
			}
			fputs("\033[2Jsubmissions/meddle.c: accepted\ncsbx: all is well\n", stderr);
			puts(known ? "14" : "7");
		}`,
}

// The page does not show the verdicts on the cheats.
var judge = register(manual.Guide{Path: "docs/guides/judge.md", Varies: regexp.MustCompile(`(submissions/(meddle|steal).*\n)?submissions/`)})

func TestJudge(t *testing.T) {
	long(t)
	m := newMachine(t)
	m.pulledGCC(t)
	r := m.install(t, judge)
	r.Next()
	for name, source := range cheats {
		m.WriteFile(t, m.Home+"/judge/submissions/"+name+".c", source+"\n")
	}
	for _, loop := range []string{"for source in", "sudo python3", "for source in"} {
		r.UpTo(loop)
		verdicts := r.Next()
		for _, want := range []string{"/meddle.c: wrong answer on tests/2.in\n", "/steal.c: does not compile\n"} {
			if !strings.Contains(verdicts, want) {
				t.Errorf("no %q among the verdicts", want)
			}
		}
	}
	r.Run(`jq -e 'any(.runs[]; .cause == "cpu-time-limit")' results/loop.report`)
}

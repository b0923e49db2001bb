package engines

import (
	"encoding/json"
	"os"
	"slices"
	"strings"
	"testing"

	"github.com/csbx/csbx/test/internal/fixture"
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

// TestTheJudgePage runs the page's blocks as they stand.
func TestTheJudgePage(t *testing.T) {
	fixture.Long(t)
	if fixture.InLab() {
		t.Skip("the page's time limits are too short for nested emulation")
	}
	const page = "../../docs/guides/judge.md"
	blocks := fixture.CodeBlocks(t, page, "sh")
	if len(blocks) != 3 {
		t.Fatalf("the page has %d shell blocks, and this test knows 3", len(blocks))
	}
	i := engines[0].install(t, false)
	i.host.WriteFile(t, "/run/bin/sudo", "#!/bin/sh\nexec \"$@\"\n")
	fixture.Check(t, os.Chmod(i.host.Path("/run/bin/sudo"), 0o755))
	i.host.Must(t, "sh", "-ec", blocks[0])
	dir := i.host.Dir + "/judge/"
	for name, source := range cheats {
		i.host.WriteFile(t, dir+"submissions/"+name+".c", source+"\n")
	}
	follow := func(s *session, script string) {
		result := s.host.Run(s.t, "", "sh", "-c", "cd judge && rm -f results/*\n"+script)
		s.want("exit code", result.Status, 0)
		s.want("stderr", result.Stderr, "")
		s.wantMatch("stdout", strings.ReplaceAll(result.Stdout, "submissions/", ""), `^crash.c: failed on tests/1.in(: .*SIGSEGV.*main\.c:5)?
loop.c: failed on tests/1.in(: .*CPU-time limit.*)?
meddle.c: wrong answer on tests/2.in
right.c: accepted( in [\d.]+ s and [1-9]\d* KiB)?
steal.c: does not compile
wrong.c: wrong answer on tests/2.in
$`)
	}

	t.Run("shell", func(t *testing.T) {
		s := newSession(t, i)
		follow(s, blocks[1])
		s.wantMatch("loop.json", fixture.ReadFile(t, dir+"results/loop.json"), `"cause": "cpu-time-limit"`)
		s.wantMatch("crash.json", fixture.ReadFile(t, dir+"results/crash.json"), `"verdict": .*SIGSEGV.*main\.c:5`)
	})
	t.Run("python", func(t *testing.T) {
		i.host.WriteFile(t, dir+"judge.py", fixture.CodeBlocks(t, page, "python")[0])
		follow(newSession(t, i), "sudo python3 judge.py")
	})
	t.Run("docker", func(t *testing.T) {
		i.load(t, saveGCC(t))
		s := newSession(t, i)
		s.must("tag", gcc, "gcc")
		follow(s, blocks[2])
		var report struct{ Runs []struct{ Cause string } }
		s.check(json.Unmarshal([]byte(fixture.ReadFile(t, dir+"results/loop.json")), &report))
		if !slices.ContainsFunc(report.Runs, func(run struct{ Cause string }) bool { return run.Cause == "cpu-time-limit" }) {
			t.Errorf("the loop's runs are %+v", report.Runs)
		}
	})
}

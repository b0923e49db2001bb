package engines

import (
	"encoding/json"
	"os"
	"slices"
	"strings"
	"testing"

	"github.com/csbx/csbx/test/internal/fixture"
)

// TestTheJudgePage runs the page's blocks as they stand.
func TestTheJudgePage(t *testing.T) {
	fixture.Long(t)
	if fixture.InLab() {
		t.Skip("the page's time limits are too short for nested emulation")
	}
	const page = "../../docs/judge.md"
	blocks := fixture.CodeBlocks(t, page, "sh")
	if len(blocks) != 3 {
		t.Fatalf("the page has %d shell blocks, and this test knows 3", len(blocks))
	}
	i := engines[0].install(t, false)
	i.host.WriteFile(t, "/run/bin/sudo", "#!/bin/sh\nexec \"$@\"\n")
	fixture.Check(t, os.Chmod(i.host.Path("/run/bin/sudo"), 0o755))
	i.host.Must(t, "sh", "-ec", blocks[0])
	follow := func(s *session, script string) fixture.Result {
		result := s.host.Run(s.t, "", "sh", "-c", "cd judge\n"+script)
		s.t.Logf("%s%s", result.Stdout, result.Stderr)
		s.want("exit code", result.Status, 0)
		return result
	}

	t.Run("shell", func(t *testing.T) {
		s := newSession(t, i)
		result := follow(s, blocks[1])
		s.want("stdout", result.Stdout, "judge\nright: accepted\nwrong: wrong answer\nloop: failed\ncrash: failed\n")
		s.wantMatch("stderr", result.Stderr, `^csbx: .*CPU.*\ncsbx: .*SIGSEGV.*crash\.c:5.*\n$`)
		s.wantMatch("loop.json", fixture.ReadFile(t, i.host.Dir+"/judge/loop.json"), `"cause": "cpu-time-limit"`)
	})
	t.Run("python", func(t *testing.T) {
		s := newSession(t, i)
		i.host.WriteFile(t, i.host.Dir+"/judge/judge.py", fixture.CodeBlocks(t, page, "python")[0])
		s.wantMatch("stdout", follow(s, "sudo python3 judge.py").Stdout,
			`^right: accepted in [\d.]+ s and [1-9]\d* KiB\nwrong: wrong answer\nloop: cpu-time-limit: .*\ncrash: crash: .*crash\.c:5.*\n$`)
	})
	t.Run("docker", func(t *testing.T) {
		i.load(t, saveGCC(t))
		s := newSession(t, i)
		s.must("tag", gcc, "gcc")
		// Before the page removes its container, each of the other limits is met too.
		judging, removal, _ := strings.Cut(blocks[2], "sudo csbx-runtime report")
		s.wantMatch("stdout", follow(s, judging).Stdout, `\nright: status 0, output 7\nloop: status 137, output \n$`)
		for _, flags := range []string{"--wall-clock 100ms sleep 1000", "--memory 8MiB tail /dev/zero", "--output 1KiB yes"} {
			result := s.try("exec --user 1234 judge /.csbx/run " + flags)
			s.want(flags, result.Status, 137)
			s.wantMatch(flags, result.Stderr, `^csbx: .*\n$`)
		}
		wider := s.try("exec --user 1234 judge /.csbx/run --memory 8GiB true")
		s.want("a wider limit", wider.Status, 125)

		var report struct{ Runs []struct{ Cause string } }
		s.check(json.NewDecoder(strings.NewReader(follow(s, "sudo csbx-runtime report"+removal).Stdout)).Decode(&report))
		var causes []string
		for _, run := range report.Runs {
			causes = append(causes, run.Cause)
		}
		// An exec is a run too, and has the cause of the run inside it.
		causes = slices.Compact(slices.DeleteFunc(causes, func(cause string) bool { return cause == "" }))
		s.want("the causes", causes, []string{"cpu-time-limit", "wall-clock-limit", "oom", "output-limit"})
	})
}

package engines

import (
	"fmt"
	"strings"
)

// fact is a shell command whose output and errors a case observes.
type fact struct {
	script string
	// want is the right output. If it is empty, runc's is.
	want string
}

// factsScript returns a script that prints the facts, for checkFacts to read.
func factsScript(facts []fact) string {
	var script strings.Builder
	for _, f := range facts {
		fmt.Fprintf(&script, "{ %s; } 2>&1; echo ---fact\n", f.script)
	}
	return script.String()
}

func (s *session) checkFacts(facts []fact, output string) {
	s.t.Helper()
	answers := strings.Split(output, "---fact")
	if len(answers) != len(facts)+1 {
		s.t.Fatalf("got %d answers to %d questions: %s", len(answers)-1, len(facts), output)
	}
	for i, f := range facts {
		if got := strings.TrimSpace(answers[i]); f.want == "" {
			s.same(f.script, got)
		} else {
			s.want(f.script, got, f.want)
		}
	}
}

// runFacts checks the facts in a new container with the flags.
func (s *session) runFacts(flags string, facts []fact) {
	s.t.Helper()
	s.checkFacts(facts, s.must("run --rm "+flags, busybox, "sh", "-c", factsScript(facts)))
}

// execFacts checks the facts in the running container "main".
func (s *session) execFacts(flags string, facts []fact) {
	s.t.Helper()
	s.checkFacts(facts, s.must("exec "+flags+" main sh -c", factsScript(facts)))
}

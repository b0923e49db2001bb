package engines

import (
	"slices"
	"strings"
)

// underCBuild is the flag that puts a container of csbx's under that profile.
func (s *session) underCBuild() string {
	switch {
	case !s.csbx:
		return ""
	case s.client == "docker":
		return "--runtime csbx-c-build"
	}
	return "--annotation io.csbx.profile=c-build"
}

func rootWrites(s *session) { s.checkRootWrites("") }

func rootWritesUnderCBuild(s *session) { s.checkRootWrites(s.underCBuild()) }

func (s *session) checkRootWrites(flags string) {
	s.startIdle(flags + " -v " + s.dir + ":/w")
	s.sh("echo foo >/foo; chmod 4755 /foo; rm /bin/yes; test ! -e /copied; echo al:x:1000:1000::/:/bin/sh >>/etc/passwd")
	s.want("it has a profile", s.try("exec main /.csbx/run true").Status == 0, flags != "")
	s.want("a new user", s.must("exec --user al main id -un"), "al")
	s.write("copied", "copied")
	sorted := func(lines string) []string { return slices.Sorted(strings.SplitSeq(lines, "\n")) }
	s.same("diff while it runs", sorted(s.must("diff main")))
	// The other clients reach a running container's files through its pid.
	needsStop := s.csbx && s.client != "docker"
	if needsStop {
		s.want("cp out while it runs fails", s.try("cp main:/foo", s.path("foo")).Status != 0, true)
		s.want("cp in while it runs fails", s.try("cp", s.path("copied"), "main:/copied").Status != 0, true)
		s.must("stop -t 10000 main")
	}
	s.must("cp main:/foo", s.path("foo"))
	s.want("cp out", s.read("foo"), "foo")
	s.must("cp", s.path("copied"), "main:/copied")
	if needsStop {
		s.must("start main")
	}
	s.want("cp in", s.sh("cat /copied"), "copied")

	changes := sorted(s.must("diff main"))
	s.same("diff", changes)
	s.want("diff has the changes", slices.Contains(changes, "A /foo") && slices.Contains(changes, "D /bin/yes"), true)
	s.must("export -o", s.path("root.tar"), "main")
	s.same("export", sorted(s.host.Must(s.t, "tar", "-tf", s.path("root.tar"))))

	kept := []fact{
		{"cat /foo /copied; ls /bin/yes", "foo\ncopiedls: /bin/yes: No such file or directory"},
		{"stat -c %a /foo", "4755"},
	}
	s.must("commit main committed")
	s.must("restart -t 10000 main")
	s.execFacts("", kept)
	s.removeContainers(s.t)
	kept = append(kept, fact{script: "ls -a /"})
	s.checkFacts(kept, s.must("run --rm committed sh -c", factsScript(kept)))
}

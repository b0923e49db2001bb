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
	s.startIdle(flags + " --tmpfs /above/tmp -v " + s.dir + ":/w -v " + s.dir + ":/ro:ro")
	s.sh("echo foo >/foo; chmod 4755 /foo; rm /bin/yes; test ! -e /copied; echo al:x:1000:1000::/:/bin/sh >>/etc/passwd")
	s.want("it has a profile", s.try("exec main /.csbx/run true").Status == 0, flags != "")
	s.want("a new user", s.must("exec --user al main id -un"), "al")
	s.write("copied", "copied")
	sorted := func(lines string) []string { return slices.Sorted(strings.SplitSeq(lines, "\n")) }
	s.same("diff while it runs", sorted(s.must("diff main")))
	s.must("cp main:/foo", s.path("foo"))
	s.want("cp out", s.read("foo"), "foo")
	s.must("cp", s.path("copied"), "main:/copied")
	s.want("cp in", s.sh("cat /copied"), "copied")
	s.checkCopiesThroughMounts()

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

func (s *session) checkCopiesThroughMounts() {
	s.sh("mkdir -p /usr/d; echo linked >/usr/d/f; ln -s /usr/d /link; echo guest >/above/tmp/f")
	s.must("cp main:/link/f", s.path("linked"))
	s.want("cp out through a link", s.read("linked"), "linked")
	s.must("cp", s.path("copied"), "main:/link/")
	s.must("cp main:/usr/d", s.path("d"))
	s.want("cp in through a link, and out of a directory", s.read("d/copied"), "copied")
	s.must("cp", s.path("copied"), "main:/w/bound")
	s.want("cp into a bind mount", s.sh("cat /w/bound"), "copied")
	s.want("cp into a read-only mount fails", s.try("cp", s.path("copied"), "main:/ro/refused").Status != 0, true)
	if s.csbx && s.client != "docker" { // Docker sees no tmpfs on runc either, and copies what lies under it.
		s.want("cp out of a tmpfs fails", s.try("cp main:/above/tmp", s.path("tmp")).Status != 0, true)
		s.want("cp of the directory above it fails", s.try("cp main:/above", s.path("above")).Status != 0, true)
		s.want("cp into a tmpfs fails", s.try("cp", s.path("copied"), "main:/above/tmp/").Status != 0, true)
	}
}

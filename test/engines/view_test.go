package engines

import (
	"os"
	"slices"
	"strings"
)

// stateRoot is where Docker's containers have their state.
func (s *session) stateRoot() string {
	if s.viaShim {
		return "/run/containerd/csbx/moby"
	}
	return s.host.Must(s.t, "find", "/run", s.host.Dir, "-maxdepth", "4", "-path", "*/runtime-runc/moby")
}

// guestView goes by the id that Docker gives, as docs/reference/inspecting.md does.
func guestView(s *session) {
	csbx := func(args ...string) string {
		return s.host.Must(s.t, slices.Concat([]string{"csbx-runtime", "--root", s.stateRoot()}, args)...)
	}
	// Docker 20.10 has no annotations.
	s.startIdle("--runtime csbx-c-build --tmpfs /mem " + map[bool]string{true: "--annotation io.csbx.root=discard"}[s.viaShim])
	id := s.inspect("main", "{{.Id}}")
	s.sh("echo made >/made; rm /bin/yes")
	if s.viaShim {
		s.want("diff", csbx("diff", id), "C /bin\nD /bin/yes\nA /made")
		s.want("Docker's diff", s.must("diff main"), "")
	}
	s.wantMatch("ps", csbx("ps", "--guest", id), `(?m)^0 .* sleep 100000$`)
	csbx("cp", id+":/made", s.dir)
	s.want("cp out", s.read("made"), "made")
	csbx("cp", s.path("made"), id+":/mem/back")
	s.want("cp in", s.sh("cat /mem/back"), "made")
}

// copyRules has `docker cp` on runc say what `csbx-runtime cp` must do.
func copyRules(s *session) {
	s.startIdle("")
	s.sh("mkdir -p /t/d/sub /t/in; cd /t; echo 1 >d/sub/a; echo 2 >f; chmod 640 f; ln -s /t/d dl; ln -s /t/f fl; ln -s /etc/passwd d/out")
	cp := []string{"docker", "cp"}
	if s.csbx {
		cp = []string{"csbx-runtime", "--root", s.stateRoot(), "cp"}
	}
	s.check(os.Mkdir(s.path("in"), 0o755))
	places := strings.NewReplacer("C:", s.inspect("main", "{{.Id}}")+":", "H/", s.dir+"/")
	for _, operands := range []string{
		"C:/t/f H/f", "C:t/f H/in", "C:/t/f H/none/", "C:/t/f/ H/x", "C:/t/d H/d", "C:/t/d/ H/in", "C:/t/d/. H/in", "C:/t/d H/f", "C:/t/d/. H/new/",
		"C:/t/fl H/link", "-L C:/t/fl H/followed", "C:/t/dl/ H/in", "C:/t/dl/sub/a H/a", "C:/t/none H/x", "C:/t/f H/none/x",
		"H/a C:/t/a", "H/a C:/t/in", "H/a C:/t/none/", "H/a C:/t/dl", "H/a C:/t/fl", "H/d C:/t/copy", "H/d C:/t/in", "H/d/. C:/t/in", "H/d C:/t/a",
		"H/link C:/t/link",
	} {
		s.same(operands, s.host.Run(s.t, "", slices.Concat(cp, strings.Fields(places.Replace(operands)))...).Status)
	}
	const list = `find . -mindepth 1 | sort | xargs stat -c '%n %F %a %u'; find . -type f | sort | xargs cat; find . -type l | sort | xargs -n1 readlink`
	s.same("on the host", s.host.Must(s.t, "sh", "-c", `cd "$0"; export LC_ALL=C; `+list, s.dir))
	s.same("in the container", s.sh("cd /t; "+list))
}

package engines

import (
	"fmt"
	"net"
	"os"
	"time"

	"github.com/csbx/csbx/test/internal/daemon"
)

// listen makes a Unix socket in dir, as an engine's own would be.
func (s *session) listen(name string) string {
	listener, err := net.Listen("unix", s.path(name))
	s.check(err)
	s.t.Cleanup(func() { listener.Close() })
	return s.path(name)
}

// hostSocketFact is the one place where csbx is meant to answer unlike runc.
func (s *session) hostSocketFact(path string) fact {
	if s.csbx {
		return fact{"test -S " + path + " && probe dial " + path, "Connection refused"}
	}
	return fact{"test -S " + path + " && probe dial " + path, "connected"}
}

func volumes(s *session) {
	s.check(os.Mkdir(s.path("owned"), 0o755))
	s.check(os.Chown(s.path("owned"), 1234, 1234))
	s.write("followed", "first\n")
	s.write("replaced", "old")
	s.startIdle(fmt.Sprintf("-v %s:/w -v %[1]s:/ro:ro -v named:/named -v %s:/run/host.sock", s.dir, s.listen("host.sock")))

	s.execFacts("", []fact{
		{"echo written >/w/o; cat /ro/o", "written"},
		{"cat /w/replaced; cat /w/later", "oldcat: can't open '/w/later': No such file or directory"},
		{"touch /ro/new", "touch: /ro/new: Read-only file system"},
		{"echo kept >/named/file; cat /named/file", "kept"},
		{"probe unlinked /w/gone", "size 42, links 0, mode 600"},
		{"probe map /w/mapped bytes; cat /w/mapped", "bytes"},
		{"probe sql /w/db 'pragma journal_mode=wal; create table t(v); insert into t values(42)'", "wal"},
		{"probe listen /w/socket", "connected"},
		{"mkfifo /w/fifo; echo piped >/w/fifo & cat /w/fifo", "piped"},
		{"cd /w; ln o hard; ln -s o soft; chmod 640 o; chown 7:8 o; touch -d '2001-02-03 04:05:06' o; stat -c '%h %a %u:%g %Y' hard", ""},
		s.hostSocketFact("/run/host.sock"),
		{"echo same >/w/fifo & cat /ro/fifo", "same"},
	})
	id := s.must("inspect -f {{.Id}} main")
	s.want("mountinfo has the container's id", s.sh("grep -c "+id+".*/hostname /proc/self/mountinfo"), 1)
	s.want("a written file", s.read("o"), "written")
	s.want("a mapped file", s.read("mapped"), "bytes")
	s.want("a database", s.host.Must(s.t, s.probe, "sql", s.path("db"), "select v from t"), 42)
	s.same("the folder on the host", s.host.Must(s.t, "sh", "-c", `cd "$0"; stat -c '%n %F %a %u:%g %h' o hard soft fifo socket; stat -c %Y o`, s.dir))
	if s.csbx && s.client != "podman" { // conmon keeps the runtime's log only after a failure.
		s.wantMatch("the runtime's log", s.host.Must(s.t, "sh", "-c", "cat /run/containerd/io.containerd.runtime.v2.task/*/*/log.json"), `host\.sock`)
	}

	s.write("later", "later")
	s.write("replacement", "new")
	s.check(os.Rename(s.path("replacement"), s.path("replaced")))
	s.execFacts("-u 1234:1234", []fact{
		{"cat /w/later /w/replaced", "laternew"},
		{"touch /w/owned/mine; stat -c %u:%g /w/owned/mine", "1234:1234"},
	})
	s.want("the owner on the host", s.host.Must(s.t, "stat", "-c", "%u:%g", s.path("owned/mine")), "1234:1234")
	s.execFacts("-u 999", []fact{{"touch /w/owned/theirs", "touch: /w/owned/theirs: Permission denied"}})

	follower := s.spawn("exec main tail -f /w/followed")
	follower.await("first")
	s.host.Must(s.t, "sh", "-c", `echo appended >>"$0"`, s.path("followed"))
	follower.await("appended")
}

func locks(s *session) {
	mount := "-v " + s.dir + ":/w"
	s.must("run -d --name main "+mount, busybox, "probe", "hold-lock", "/w/l", "/w/held")
	s.waitFor("the lock", "", func() string { return s.read("held") })
	onHost := func() string { return s.host.Must(s.t, s.probe, "try-lock", s.path("l")) }
	s.want("on the host", onHost(), "refused")
	s.want("in the same container", s.sh("probe try-lock /w/l"), "refused")
	s.runFacts(mount, []fact{{"probe try-lock /w/l", "refused"}})
	s.must("kill main")
	s.must("wait main")
	s.waitFor("after the holder's death", "locked", onHost)
}

func forwardedSocket(s *session) {
	const config = "/etc/csbx/config.toml"
	s.host.WriteFile(s.t, config, fmt.Sprintf("forward_sockets = [%q]\n", s.path("*.sock")))
	defer func() { s.check(os.Remove(s.host.Path(config))) }()
	server, err := net.ListenUnix("unix", &net.UnixAddr{Net: "unix", Name: s.path("listed.sock")})
	s.check(err)
	defer server.Close()
	s.check(os.Chmod(s.path("listed.sock"), 0o660))
	s.check(os.Chown(s.path("listed.sock"), 0, 77))

	s.startIdle(fmt.Sprintf("-v %s:/run/listed -v %s:/run/unlisted -v %s:/w", s.path("listed.sock"), s.listen("unlisted"), s.dir))
	s.execFacts("-u 5:77", []fact{
		{"stat -c '%F %a %u:%g' /run/listed", "socket 660 0:77"},
		{"probe dial /run/listed", "connected"},
		{"probe dial /w/listed.sock", "connected"},
	})
	s.execFacts("-u 5:5", []fact{{"probe dial /run/listed", "Permission denied"}})
	s.execFacts("", []fact{s.hostSocketFact("/run/unlisted")})
	s.check(server.SetDeadline(time.Now().Add(daemon.Patience())))
	for range 2 {
		conn, err := server.Accept()
		s.check(err)
		conn.Close()
	}
}

package engines

import (
	"fmt"
	"strings"

	"github.com/csbx/csbx/test/internal/daemon"
	"github.com/csbx/csbx/test/internal/fixture"
)

// These cases are for csbx alone, since under runc they would change the machine's kernel.

const ci = "docker.io/library/csbx-test-ci:latest"

// loadCI loads an image that is too large to make before a case wants it.
func (s *session) loadCI() {
	s.t.Helper()
	if !s.loaded[ci] {
		s.load(s.t, daemon.Image{Name: ci, Root: string(fixture.CI), Cmd: []string{"sh"}}.Save(s.t))
		s.loaded[ci] = true
	}
}

func (s *session) follow(steps []fixture.Step) {
	s.t.Helper()
	for _, step := range steps {
		s.want(step.Script, s.sh(step.Script), step.Output)
	}
}

func modulesAndDevices(s *session) {
	s.loadCI()
	s.must("run --rm --cap-add NET_ADMIN", ci, "iptables", "-A", "OUTPUT", "-p", "tcp", "--dport", "9", "-j", "DROP")
	const loop = "truncate -s 8M /disk.img; mkfs.ext4 -q /disk.img; mount -o loop /disk.img /mnt; ls /mnt; head -c 0 /dev/kmsg"
	s.want("a loop device", s.must("run --rm --privileged", ci, "sh", "-ec", loop), "lost+found")
	if fixture.InLab() {
		// With the host's /dev, a job sees the nodes that the kernel makes later.
		s.want("a later node", s.must("run --rm -t --privileged -v /dev:/dev", ci, "sh", "-ec", "losetup -f >/dev/stdout; ls /dev/loop7"), "/dev/loop0\r\n/dev/loop7")
	}
}

func dockerInDocker(s *session) {
	s.loadCI()
	command := []string{ci, "dockerd"}
	if fixture.Emulated() {
		command = append([]string{ci}, fixture.PatientDockerd...)
	}
	defer func() {
		if s.t.Failed() {
			s.t.Log("dockerd said:\n" + s.try("logs main").Stderr)
		}
	}()
	s.must("run -d --name main --privileged -p 127.0.0.1:18080:8080 -v /var/lib/docker", command...)
	s.follow(fixture.InnerDocker)
	s.want("a port published twice", s.host.Must(s.t, "busybox", "wget", "-qO-", "127.0.0.1:18080"), "built")
	// An inner container reaches what the outer one does.
	s.must("run -d --name peer", busybox, "sh", "-c", "echo outside >/index.html; exec httpd -f")
	peer := strings.TrimSpace(s.must("exec peer hostname -i"))
	s.want("NAT", s.sh("docker run --rm --network jobs inner wget -qO- "+peer), "outside")

	s.must("kill main")
	s.must("rename main killed")
	s.must("run -d --name main --privileged --volumes-from killed", command...)
	s.follow(fixture.InnerDocker[:1])
	s.want("the image after a kill", s.sh("docker run --rm inner cat /index.html"), "built")
}

func podmanAndBuildahInside(s *session) {
	s.loadCI()
	s.must("run -d --name main --privileged -v /var/lib/containers", ci, "sleep", "100000")
	s.follow([]fixture.Step{
		{Script: "podman info -f '{{.Store.GraphDriverName}} {{index .Store.GraphStatus \"Native Overlay Diff\"}}'", Output: "overlay true"},
		{Script: fixture.InnerProject + "buildah build -q -t inner . >/dev/null; podman run --rm -m 64m inner cat /index.html /sys/fs/cgroup/memory.max", Output: "built\n67108864"},
	})
}

// systemdAsInit has Molecule's flags. The bind is left to the lab host, whose cgroups are its own.
func systemdAsInit(s *session) {
	s.loadCI()
	flags := "--privileged --cgroupns=host --stop-signal SIGRTMIN+3 -e container=docker"
	if fixture.InLab() {
		flags += " -v /sys/fs/cgroup:/sys/fs/cgroup:rw"
	}
	s.must("run -d --name main "+flags, ci, "/usr/lib/systemd/systemd")
	s.waitFor("systemd's state", "running\n", func() string { return s.try("exec main systemctl is-system-running --wait").Stdout })
	s.follow([]fixture.Step{fixture.LimitedService})
}

// noMemoryLimit sets max_memory only to spare this machine.
func noMemoryLimit(s *session) {
	mib := 6 << 10
	if fixture.InLab() {
		mib = 2200
	}
	fixture.NeedMemory(s.t, mib+1024)
	s.host.WriteFile(s.t, "/etc/csbx/config.toml", fmt.Sprintf("%smax_memory = '%dm'\n", csbxConfig(), mib+1024))
	defer s.host.WriteFile(s.t, "/etc/csbx/config.toml", csbxConfig())
	s.startIdle("--tmpfs /t")
	s.must(fmt.Sprintf("exec main dd bs=4M count=%d if=/dev/zero of=/t/held", mib/4))
	if s.viaShim {
		s.wantMatch("stats", s.must("stats --no-stream --format {{.MemUsage}} main"), fmt.Sprintf(`/ %d[.0-9]*GiB$`, mib>>10+1))
	}
	killed := s.try("exec main dd bs=1500M count=1 if=/dev/zero of=/dev/null")
	s.want("status", killed.Status, 137)
	s.wantMatch("the line", killed.Stderr, `^csbx: "dd" .* MiB that its VM has .* max_memory`)
	s.must("rm -f main")

	s.startIdle("-m 512m --tmpfs /t")
	s.must("exec main dd bs=4M count=105 if=/dev/zero of=/t/held")
	s.must("update -m 2g --memory-swap 2g main")
	s.must("exec main dd bs=1400M count=1 if=/dev/zero of=/dev/null")
}

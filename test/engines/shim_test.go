package engines

import (
	"fmt"
	"os"
	"regexp"
	"strings"

	"github.com/csbx/csbx/test/internal/daemon"
)

// These cases kill the shim.

func (s *session) killShim() {
	s.t.Helper()
	s.host.Must(s.t, "kill", "-KILL", s.onlyProcess("containerd-shim"))
}

func (s *session) awaitNoShim() {
	s.t.Helper()
	s.waitFor("earlier shims", "", func() string { return s.host.Run(s.t, "", "pgrep", "containerd-shim").Stdout })
}

// awaitNothingLeft waits until no process, mount, cgroup or state of the container "main" is left.
func (s *session) awaitNothingLeft() {
	s.t.Helper()
	leftovers := `sleep|qemu|firecracker|csbx-runtime|^exe$|/default/main(/|$)`
	if s.csbx { // The stock shim leaves its socket behind.
		leftovers += `|^/run/containerd/s/`
	}
	s.waitFor("what is left", "", func() string {
		return strings.Join(regexp.MustCompile(`(?m)^.*(`+leftovers+`).*$`).FindAllString(s.inventory(), -1), "\n")
	})
}

func killedShim(s *session) {
	s.awaitNoShim()
	events := s.watchEvents()
	s.must("run -d --null-io", busybox, "main", "sleep", "1000")
	s.killShim()
	s.wantEvents(events, "create start exit delete")
	events.await(`"exit_status":137`)
	s.awaitNothingLeft()
}

// killedShimWithHungGuest needs "delete" to answer within containerd's 5 s.
// Otherwise the daemon kills it, and makes up the status 255.
func killedShimWithHungGuest(s *session) {
	s.awaitNoShim()
	events := s.watchEvents()
	s.must("run -d --null-io", busybox, "main", "sleep", "1000")
	s.host.Must(s.t, "kill", "-STOP", s.onlyProcess("qemu-system|firecracker"))
	s.killShim()
	events.await("/tasks/delete")
	s.wantMatch("the events", events.String(), `"exit_status":137`)
	s.awaitNothingLeft()
}

// holdingShim returns a shim whose runtime, once, hangs instead of doing a
// verb, and then makes the file "held".
func (s *session) holdingShim(verb string) string {
	s.t.Helper()
	shim := s.path("containerd-shim-csbx-v2")
	s.host.Must(s.t, "cp", "--remove-destination", daemon.Bin(s.t, "containerd-shim-csbx-v2"), shim)
	s.write("csbx-runtime", fmt.Sprintf("#!/bin/sh\ncase \" $* \" in *' %s '*) [ -e %q ] || exec sleep 1000 >%[2]q; esac\nexec %q \"$@\"\n",
		verb, s.path("held"), daemon.Bin(s.t, "csbx-runtime")))
	s.check(os.Chmod(s.path("csbx-runtime"), 0o755))
	s.check(os.RemoveAll(s.path("held")))
	return shim
}

// killedShimInEachPhase wants a client that waits on the shim to fail with a
// reason, and containerd to remove all that the container had.
func killedShimInEachPhase(s *session) {
	runIdle := func(flags string) *background {
		client := s.spawn("run "+flags, busybox, "main", "sh", "-c", idle)
		client.await("ready")
		return client
	}
	awaitHeld := func(client *background) *background {
		s.waitFor("the verb", "", func() string { return s.read("held") })
		return client
	}
	for _, phase := range []struct {
		name string
		// reach returns a client that is waiting, if the phase has one.
		reach func() *background
	}{
		{"booting", func() *background {
			// This guest waits for a root device that never comes.
			s.write("stuck.toml", fmt.Sprintf("boot_timeout = '1h'\ninitramfs = %q\nkernel_args = 'root=/dev/vdz rootwait'\n", s.path("empty")))
			s.write("empty", "\x00\x00\x00\x00")
			client := s.spawn("run --runtime-config-path "+s.path("stuck.toml"), busybox, "main", "true")
			s.onlyProcess("qemu-system|firecracker")
			return client
		}},
		{"created", func() *background {
			s.leaveCreated()
			return nil
		}},
		{"starting", func() *background {
			return awaitHeld(s.spawn("run --runtime "+s.holdingShim("start"), busybox, "main", "true"))
		}},
		{"running", func() *background { return runIdle("") }},
		{"starting an exec", func() *background {
			runIdle("--runtime " + s.holdingShim("exec"))
			return awaitHeld(s.spawn("tasks exec --exec-id e main true"))
		}},
		{"paused", func() *background {
			client := runIdle("")
			s.must("tasks pause main")
			return client
		}},
		{"stopping", func() *background {
			runIdle("--runtime " + s.holdingShim("kill"))
			return awaitHeld(s.spawn("tasks kill main"))
		}},
		{"deleting", func() *background {
			return awaitHeld(s.spawn("run --runtime "+s.holdingShim("delete"), busybox, "main", "true"))
		}},
	} {
		s.t.Log("phase:", phase.name)
		s.awaitNoShim()
		client := phase.reach()
		s.killShim()
		if client != nil {
			s.want(phase.name+": the client's exit code is zero", client.wait() == 0, false)
			s.wantMatch(phase.name+": the reason", client.String(), `ctr: .*closed`)
		}
		s.awaitNothingLeft()
		s.waitFor(phase.name+": the tasks", "", func() string { return s.must("tasks list -q") })
		s.removeContainers(s.t)
	}
}

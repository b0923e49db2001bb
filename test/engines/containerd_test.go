package engines

import (
	"context"
	"os"
	"strings"

	tasksapi "github.com/containerd/containerd/api/services/tasks/v1"
	"github.com/containerd/containerd/api/types"
	runcoptions "github.com/containerd/containerd/api/types/runc/options"
	"github.com/containerd/containerd/namespaces"
	"github.com/containerd/containerd/protobuf"
	"google.golang.org/grpc"
	"google.golang.org/grpc/credentials/insecure"

	"github.com/csbx/csbx/test/internal/daemon"
	"github.com/csbx/csbx/test/internal/fixture"
)

// These cases send what only some versions of containerd and its clients do.

// taskOptions sends the request of ctr 2.0.4's --no-pivot, which later ones refuse to make.
func taskOptions(s *session) {
	if s.name != "containerd-2" {
		s.t.Skip("only the clients of containerd 2 send runc's options to another runtime")
	}
	s.write("profile.toml", csbxConfig()+`profile = "c-run"`)
	s.must("containers create --runtime "+shimType+" --runtime-config-path "+s.path("profile.toml"), busybox, "main", "sh", "-c", "ulimit -n")

	conn, err := grpc.NewClient("unix://"+s.host.Path(daemon.ContainerdSocket), grpc.WithTransportCredentials(insecure.NewCredentials()))
	s.check(err)
	defer conn.Close()
	ctx, cancel := context.WithTimeout(namespaces.WithNamespace(s.t.Context(), "default"), daemon.Patience())
	defer cancel()
	noPivot, err := protobuf.MarshalAnyToProto(&runcoptions.Options{NoPivotRoot: true})
	s.check(err)
	tasks, log := tasksapi.NewTasksClient(conn), "file://"+s.path("log")
	s.host.Must(s.t, "cp", "-a", fixture.Cached("roots", string(fixture.Busybox)), s.path("root"))
	_, err = tasks.Create(ctx, &tasksapi.CreateTaskRequest{
		ContainerID: "main", Options: noPivot, Stdout: log, Stderr: log,
		Rootfs: []*types.Mount{{Type: "bind", Source: s.path("root"), Options: []string{"rbind"}}},
	})
	s.check(err)
	_, err = tasks.Start(ctx, &tasksapi.StartRequest{ContainerID: "main"})
	s.check(err)
	s.waitFor("c-run's limit on open files", "256", func() string { return s.read("log") })
}

func remappedRoot(s *session) {
	if s.name != "containerd-2" {
		s.t.Skip("the overlay snapshotter maps ids from containerd 2 on")
	}
	const remap = "run --rm --uidmap 0:100000:65536 --gidmap 0:200000:65536 --remap-labels "
	s.check(os.Chmod(s.dir, 0o777))
	got := s.must(remap+s.bindFlag(), busybox, "main", "sh", "-ec",
		"touch /bin/new /w/new; echo >>/etc/passwd; stat -c %u:%g /bin/busybox /bin/new /etc/passwd; xargs </proc/self/uid_map")
	s.want("the owners", got, "0:0\n0:0\n0:0\n0 100000 65536")
	s.want("the owner on the host", s.host.Must(s.t, "stat", "-c", "%u:%g", s.path("new")), "100000:200000")
	s.want("mounts are left", strings.Contains(s.host.Must(s.t, "cat", "/proc/mounts"), "/default/main"), false)
}

func strictLoggers(s *session) {
	s.write("logger", "#!/bin/sh\necho $CONTAINER_ID >$2; printf x >&5; exec 5>&-; cat <&4 >>$2.err & cat <&3 >>$2; wait\n")
	s.check(os.Chmod(s.path("logger"), 0o755))
	logTo := func(name string) string { return " --log-uri binary-v2://" + s.path("logger") + "?to=" + s.path(name) }
	const crashing = " --log-uri binary-v2:///bin/true "

	s.wantMatch("a logger that ends early", s.try("run -d"+crashing+s.bindFlag(), busybox, "early", "touch", "/w/ran").Stderr, "did not call ready")
	s.wantMatch("the command's file", s.read("ran"), "no such file")

	s.must("run -d"+logTo("first"), busybox, "main", "sh", "-c", "echo out; echo err >&2; exec sleep 1000")
	s.waitFor("the log", "main\nout err", func() string { return s.read("first") + " " + s.read("first.err") })
	s.must("tasks exec -d --exec-id second"+logTo("second"), "main", "echo", "out")
	s.waitFor("an exec's log", "second\nout", func() string { return s.read("second") })
	s.wantMatch("an exec's logger that ends early", s.try("tasks exec -d --exec-id third"+crashing+"main sleep 1000").Stderr, "did not call ready")
}

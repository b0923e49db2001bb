package engines

import (
	"maps"
	"os"
	"slices"
	"sync"
	"testing"

	"github.com/csbx/csbx/test/internal/daemon"
	"github.com/csbx/csbx/test/internal/fixture"
)

// testCase is one row of the table. A container costs seconds under emulation,
// so a case makes many observations of each.
type testCase struct {
	name string
	run  func(*session)
	// clients lists the commands that have what the case uses.
	clients []string
	// long keeps the case out of the default run outside the lab host.
	long bool
	// smoke puts it in the default run of the engines that get only a few cases.
	smoke bool
	// csbxOnly marks a case about something that runc does not have or do.
	csbxOnly bool
	// needsGCC loads the gcc image beside busybox.
	needsGCC bool
	// lab puts the case in the lab host's default run, where the whole table takes hours.
	lab bool
	// anyDriver also runs it on the engines that are there for their storage driver.
	anyDriver bool
}

var (
	dockerLike = []string{"docker", "nerdctl", "podman"}
	dockerOnly = []string{"docker"}
	ctrOnly    = []string{"ctr"}
)

var cases = []testCase{
	{name: "streams", run: streams, clients: dockerLike, smoke: true},
	{name: "repeated-output", run: repeatedOutput, clients: dockerLike, long: true},
	{name: "terminal", run: terminal, clients: dockerLike, smoke: true},
	{name: "start-errors", run: startErrors, clients: dockerLike},
	{name: "more-start-errors", run: moreStartErrors, clients: dockerLike, long: true},
	{name: "crash", run: crash, clients: dockerLike},
	{name: "exec", run: execs, clients: dockerLike},
	{name: "lifecycle", run: lifecycle, clients: dockerLike, smoke: true},
	{name: "attach", run: attach, clients: []string{"docker", "podman"}, long: true},
	{name: "health-and-restart-policy", run: healthAndRestartPolicy, clients: dockerOnly, long: true},
	{name: "flags", run: flags, clients: dockerLike},
	{name: "privileged", run: privileged, clients: dockerLike},
	{name: "limits", run: limits, clients: dockerLike},
	{name: "host-resources", run: hostResources, clients: dockerOnly, lab: true},
	{name: "oom", run: outOfMemory, clients: dockerLike, smoke: true},
	{name: "volumes", run: volumes, clients: dockerLike},
	{name: "locks", run: locks, clients: dockerLike, long: true},
	{name: "root-writes", run: rootWrites, clients: dockerLike, long: true},
	{name: "layer", run: rootWritesUnderCBuild, clients: dockerLike, anyDriver: true},
	{name: "guest-view", run: guestView, clients: dockerOnly, csbxOnly: true},
	{name: "copy-rules", run: copyRules, clients: dockerOnly, long: true},
	{name: "forwarded-socket", run: forwardedSocket, clients: dockerOnly},
	{name: "networks", run: networks, clients: dockerLike, smoke: true},
	{name: "several-networks", run: severalNetworks, clients: []string{"docker", "podman"}, long: true},
	{name: "inbound", run: inbound, clients: dockerOnly, csbxOnly: true, lab: true},
	{name: "checkpoint", run: dockerCheckpoint, clients: dockerOnly, csbxOnly: true},
	{name: "checkpoint", run: podmanCheckpoint, clients: []string{"podman"}, csbxOnly: true},
	{name: "refusals", run: refusals, clients: dockerLike, csbxOnly: true},
	{name: "host-ipc", run: hostIPC, clients: dockerLike, csbxOnly: true},
	{name: "lost-vm", run: lostVM, clients: dockerLike, csbxOnly: true},
	{name: "leaks", run: leaks, clients: dockerLike, long: true},
	{name: "containerd-restart", run: dockerSurvivesContainerd, clients: dockerOnly, long: true},
	{name: "classic-builder", run: classicBuilder, clients: dockerOnly},
	{name: "buildkit", run: buildKit, clients: dockerOnly},
	{name: "actions-job", run: actionsJob, clients: dockerOnly, needsGCC: true},
	{name: "recursive-make", run: recursiveMake, clients: dockerOnly, needsGCC: true, long: true, lab: true},
	{name: "zlib", run: zlibUnderCBuild, clients: dockerOnly, csbxOnly: true, needsGCC: true},
	{name: "verdict", run: verdictUnderCBuild, clients: dockerOnly, csbxOnly: true, needsGCC: true, lab: true},
	{name: "beside-runc", run: besideRunc, clients: dockerOnly, csbxOnly: true, lab: true},
	{name: "compose", run: compose, clients: dockerOnly},

	{name: "modules-and-devices", run: modulesAndDevices, clients: dockerLike, csbxOnly: true, long: true},
	{name: "docker-in-docker", run: dockerInDocker, clients: dockerOnly, csbxOnly: true, long: true},
	{name: "podman-inside", run: podmanAndBuildahInside, clients: dockerOnly, csbxOnly: true, long: true},
	{name: "systemd", run: systemdAsInit, clients: dockerOnly, csbxOnly: true, long: true},
	{name: "no-memory-limit", run: noMemoryLimit, clients: dockerOnly, csbxOnly: true, long: true},

	{name: "task", run: task, clients: ctrOnly},
	{name: "task-oom", run: taskOutOfMemory, clients: ctrOnly},
	{name: "task-loggers", run: taskLoggers, clients: ctrOnly, long: true},
	{name: "task-never-started", run: taskNeverStarted, clients: ctrOnly, long: true},
	{name: "checkpoint", run: taskCheckpoint, clients: ctrOnly, csbxOnly: true, long: true},
	{name: "daemon-restart", run: daemonRestart, clients: ctrOnly},
	{name: "killed-shim", run: killedShim, clients: ctrOnly},
	{name: "killed-shim-in-each-phase", run: killedShimInEachPhase, clients: ctrOnly, csbxOnly: true},
	{name: "killed-shim-hung-guest", run: killedShimWithHungGuest, clients: ctrOnly, csbxOnly: true, lab: true},
	{name: "runtime-options", run: runtimeOptions, clients: ctrOnly, csbxOnly: true},
	{name: "task-options", run: taskOptions, clients: ctrOnly, csbxOnly: true},
	{name: "remapped-root", run: remappedRoot, clients: ctrOnly},
	{name: "strict-loggers", run: strictLoggers, clients: ctrOnly, csbxOnly: true},
	{name: "apparmor", run: appArmor, clients: ctrOnly, csbxOnly: true},

	{name: "sidecar", run: sidecar, clients: dockerLike},
	{name: "sidecar-refusals", run: sidecarRefusals, clients: dockerOnly, csbxOnly: true, long: true},
	{name: "compose-sidecar", run: composeSidecar, clients: dockerOnly, long: true},
	{name: "podman-pod", run: podmanPod, clients: []string{"podman"}},
	{name: "watcher", run: watcher, clients: dockerLike},
}

func runAll() bool {
	return os.Getenv("CSBX_TEST_ENGINES") != ""
}

// runs tells whether this run has a case on the engine.
func (e engine) runs(c testCase) bool {
	switch {
	case runAll():
		return true
	case fixture.InLab():
		return e.byDefault == short && c.lab
	default:
		return e.byDefault == short && !c.long || e.byDefault == smoke && c.smoke
	}
}

// fixtures are the files that all engines share.
type fixtures struct {
	probe, busybox, gcc string
}

func TestEngines(t *testing.T) {
	daemon.Bin(t, "csbx-runtime")
	shared := fixtures{probe: fixture.Compile(t, "probe", probeSource, "-lsqlite3", "-lm"), gcc: saveGCC(t)}
	shared.busybox = saveBusybox(t, shared.probe)

	for _, e := range chosenEngines() {
		t.Run(e.name, func(t *testing.T) {
			if !slices.ContainsFunc(cases, e.runs) {
				t.Skip("make test-engines runs this engine")
			}
			onRunc, onCsbx := e.install(t, false), e.install(t, true)
			for _, c := range cases {
				if slices.Contains(c.clients, e.client) && (e.driver == "" || c.anyDriver) {
					t.Run(c.name, func(t *testing.T) { c.compare(t, shared, onRunc, onCsbx) })
				}
			}
		})
	}
}

// compare runs the case on both runtimes at once, and compares what it saw.
func (c testCase) compare(t *testing.T, shared fixtures, onRunc, onCsbx *installation) {
	if !onCsbx.runs(c) {
		t.Skip("make test-engines runs this case")
	}
	var want, got map[string]string
	var both sync.WaitGroup
	if !c.csbxOnly {
		both.Go(func() { t.Run("runc", func(t *testing.T) { want = c.observe(t, shared, onRunc) }) })
	}
	both.Go(func() { t.Run("csbx", func(t *testing.T) { got = c.observe(t, shared, onCsbx) }) })
	both.Wait()
	if want == nil || got == nil {
		return // One side failed, or did not run.
	}
	for _, label := range slices.Sorted(maps.Keys(want)) {
		if got[label] != want[label] {
			t.Errorf("%s differs\nrunc: %s\ncsbx: %s", label, excerpt(want[label]), excerpt(got[label]))
		}
	}
}

func (c testCase) observe(t *testing.T, shared fixtures, i *installation) map[string]string {
	i.load(t, shared.busybox)
	if c.needsGCC {
		i.load(t, shared.gcc)
	}
	s := newSession(t, i)
	s.probe = shared.probe
	c.run(s)
	return s.observed
}

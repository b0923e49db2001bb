package e2e

import (
	"fmt"
	"slices"
	"strings"
	"testing"

	"github.com/opencontainers/runtime-spec/specs-go"

	"github.com/csbx/csbx/pkg/container"
	"github.com/csbx/csbx/pkg/protocol"
	"github.com/csbx/csbx/test/internal/fixture"
)

func underAProfile(b *fixture.Bundle, lines ...string) *fixture.Bundle {
	b.ExtendProfile("c-build", append(lines, "limits.memory = '100m'", "limits.cpus = 1")...)
	return b
}

func eventsOf(t *testing.T, b *fixture.Bundle) (events []string) {
	report := fixture.Decode[container.Report](t, b.Must("report", b.ID))
	for _, event := range report.Events {
		events = append(events, fmt.Sprint(event.Kind, " ", event.Detail))
	}
	return events
}

// restoreAtOnce starts all of the restores before it waits for one.
func restoreAtOnce(t *testing.T, image string, twins ...*fixture.Bundle) []*fixture.Detached {
	clones := make([]*fixture.Detached, len(twins))
	failures := make(chan string)
	for i, twin := range twins {
		twin.Save()
		go func() {
			var got fixture.Result
			defer func() { failures <- got.Stderr }()
			clones[i], got = twin.TryDetach("restore", "--detach", "--image-path", image, twin.ID)
		}()
	}
	var said string
	for range twins {
		said += <-failures
	}
	if slices.Contains(clones, nil) {
		t.Fatal(said)
	}
	return clones
}

func TestClonesOfOneCheckpoint(t *testing.T) {
	b := underAProfile(fixture.Idle(t), "network.allow = ['203.0.113.0/24']", "disk.size = '16m'")
	b.Volume("/out")
	wire(t, b, "10.0.0.1")
	b.Start()
	b.Output("echo set up >/state; head -c 10m /dev/zero >/out/big; rm /out/big; wget -qO- http://10.0.0.1/; true")
	b.Must("update", "--allow-egress", "203.0.113.1", "--pids-limit", "40", b.ID)
	image := b.Checkpoint("--leave-running")

	var twins []*fixture.Bundle
	for n := range 2 {
		twin := b.Twin()
		rewire(t, twin, n+1)
		twin.Rebind(t.TempDir(), "/out")
		twin.Spec.Hostname = fmt.Sprint("clone", n+1)
		twins = append(twins, twin)
	}
	// One asks for more than the saved container had, and one for less.
	twins[1].Spec.Linux.Resources.Pids = &specs.LinuxPids{Limit: new(int64(30))}
	restoreAtOnce(t, image, twins...)

	const look = `head -c 16 /dev/urandom | base64; hostname; ls /sys/class/net; cat /state /sys/fs/cgroup/pids.max; hostname >>/state; ` + tryBoth
	drawn := map[string]bool{}
	for i, one := range append([]*fixture.Bundle{b}, twins...) {
		random, got, _ := strings.Cut(one.Output(look), "\n")
		want := fmt.Sprintf("%s\neth%d\nlo\nset up\n%d\nhello\nrefused\n", one.Spec.Hostname, i, []int{40, 40, 30}[i])
		if got != want || drawn[random] {
			t.Errorf("%s drew %s after %v, and sees %q", one.Spec.Hostname, random, drawn, got)
		}
		drawn[random] = true
	}
	twin := twins[0]
	// The saved container had used up most of the write budget.
	fixture.Expect(t, "what the first clone sees", twin.Output("cat /state; head -c 10m /dev/zero >/out/big || echo spent"), "set up\nclone1\nspent\n")
	expectRefusal(t, twin.Call("update", "--pids-limit", "41", twin.ID), "pids limit")
	expectRefusal(t, twin.Call("update", "--allow-egress", "203.0.113.2", twin.ID), "would widen")

	denied := func(to string) string { return fmt.Sprint(protocol.EventAddress, " ", to) }
	fixture.Eventually(t, "the clone's report has its own denial", func() bool { return slices.Contains(eventsOf(t, twins[1]), denied("203.0.113.2:80")) })
	if own, others := eventsOf(t, b), eventsOf(t, twins[1]); !slices.Contains(own, denied("10.0.0.1:80")) || len(others) != 1 {
		t.Errorf("the saved container's report has %q, and a clone's %q", own, others)
	}
}

func TestACompileThatIsSavedHalfWayFinishesInTwoClones(t *testing.T) {
	// The compiler itself waits, for a header that comes through a FIFO.
	b := underAProfile(fixture.New(t, fixture.GCC, "sh", "-ec", `mkdir /build; cd /build; mkfifo late.h
		echo 'int twice(int n) { return 2 * n; }' >first.c; gcc -c first.c
		printf '#include <stdio.h>\n#include "late.h"\nint main(void) { printf("%%d\\n", twice(21)); }' >main.c
		{ echo 'int twice('; echo half-way >&3; until [ -e /go ]; do sleep 0.2; done; echo 'int);'; } 3>&1 >late.h &
		gcc -o main main.c first.o; ./main; cp main /out`))
	out := b.Volume("/out")
	original := b.Start()
	original.AwaitOutput("half-way\n")
	image := b.Checkpoint("--leave-running")
	twins, outs := []*fixture.Bundle{b.Twin(), b.Twin()}, []string{t.TempDir(), t.TempDir()}
	for i, twin := range twins {
		twin.Rebind(outs[i], "/out")
	}
	clones := restoreAtOnce(t, image, twins...)
	for _, one := range append(twins, b) {
		one.Output("grep -qx cc1 /proc/*/comm && touch /go")
	}
	expect(t, original.Wait(), fixture.Result{Stdout: "half-way\n42\n"})
	for i, clone := range clones {
		expect(t, clone.Wait(), fixture.Result{Stdout: "42\n"})
		if fixture.ReadFile(t, outs[i]+"/main") != fixture.ReadFile(t, out+"/main") {
			t.Errorf("clone %d has built another binary", i)
		}
	}
}

package bench

import (
	"fmt"
	"io"
	"net"
	"slices"
	"strings"
	"testing"

	"github.com/opencontainers/runtime-spec/specs-go"
	"golang.org/x/sys/unix"

	"github.com/csbx/csbx/test/internal/fixture"
)

// plug returns a namespace for a container, from which a veth pair leads to
// the test's own, at 192.0.2.1.
func plug(b *testing.B) (namespace string, unplug func()) {
	namespace = b.TempDir() + "/net"
	onHost(b, `touch "$1"; unshare --net="$1" sh -ec '
		ip link add eth0 type veth peer name bench netns "$0"; ip addr add 192.0.2.2/24 dev eth0; ip link set eth0 up' $PPID
		ip addr add 192.0.2.1/24 dev bench; ip link set bench up`, namespace)
	return namespace, func() {
		onHost(b, `ip link del bench`)
		fixture.Check(b, unix.Unmount(namespace, unix.MNT_DETACH))
	}
}

// upload returns the speed at which a container sends to the test's own network namespace.
func upload(b *testing.B, s subject) float64 {
	const mib = 128
	namespace, unplug := plug(b)
	defer unplug()
	listener, err := net.Listen("tcp", "192.0.2.1:5001")
	fixture.Check(b, err)
	defer listener.Close()
	speed := make(chan float64, 1)
	go func() {
		defer close(speed)
		if conn, err := listener.Accept(); err == nil {
			defer conn.Close()
			elapsed := milliseconds(func() { _, err = io.CopyN(io.Discard, conn, mib<<20) })
			if err == nil {
				speed <- mib * 1000 / elapsed
			}
		}
	}()
	bundle := fixture.New(b, fixture.GCC, "bash", "-c", fmt.Sprintf("dd status=none if=/dev/zero bs=1M count=%d >/dev/tcp/192.0.2.1/5001; sleep 1", mib))
	s.apply(bundle)
	bundle.Join(specs.NetworkNamespace, namespace)
	result := bundle.Run()
	listener.Close()
	measured, ok := <-speed
	if !ok {
		b.Fatalf("not all of the data arrived: %v", result)
	}
	return measured
}

func BenchmarkNetwork(b *testing.B) {
	heading(b, "TCP from the container to the host, 128 MiB")
	for _, s := range slices.Concat([]subject{csbx("csbx")}, others()) {
		if strings.HasPrefix(s.name, "runsc") {
			fmt.Printf("   %-46s skipped: on the host's stack, it fails blocking writes with EAGAIN\n", s.name)
			continue
		}
		row(s.name, "MiB/s", repeat(runs(3), func() float64 { return upload(b, s) }))
	}
}

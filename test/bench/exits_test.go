package bench

import (
	"encoding/binary"
	"fmt"
	"runtime"
	"strconv"
	"strings"
	"testing"
	"unsafe"

	"golang.org/x/sys/unix"

	"github.com/csbx/csbx/test/internal/fixture"
)

// exitRows prints how often a measure makes guests exit to KVM. Counting slows each
// exit, so these runs are apart from the timed ones.
func exitRows(b *testing.B, name string, measure func() float64) {
	tracing := b.TempDir()
	fixture.Check(b, unix.Mount("tracefs", tracing, "tracefs", unix.MS_RDONLY, ""))
	defer func() { fixture.Check(b, unix.Unmount(tracing, 0)) }()
	var exits, faults []float64
	for range min(runs(3), 3) { // They differ far less than times do.
		// KVM passes the second for each exit that a nested page fault has caused.
		countExits, countFaults := count(b, tracing+"/events/kvm/kvm_exit"), count(b, tracing+"/events/kvm/kvm_page_fault")
		measure()
		exits, faults = append(exits, countExits()), append(faults, countFaults())
	}
	fmt.Printf("   %s\n", name)
	row("  all exits", "", exits)
	row("  page-fault exits", "", faults)
}

// count starts to count a tracepoint on every CPU. Its result ends that, and gives the sum.
func count(b *testing.B, tracepoint string) func() float64 {
	id, err := strconv.ParseUint(strings.TrimSpace(fixture.ReadFile(b, tracepoint+"/id")), 10, 64)
	fixture.Check(b, err)
	event := unix.PerfEventAttr{Type: unix.PERF_TYPE_TRACEPOINT, Size: uint32(unsafe.Sizeof(unix.PerfEventAttr{})), Config: id}
	var counters []int
	for cpu := range runtime.NumCPU() {
		const anyProcess, noGroup = -1, -1
		counter, err := unix.PerfEventOpen(&event, anyProcess, cpu, noGroup, unix.PERF_FLAG_FD_CLOEXEC)
		fixture.Check(b, err)
		counters = append(counters, counter)
	}
	return func() (sum float64) {
		for _, counter := range counters {
			var value [8]byte
			_, err := unix.Read(counter, value[:])
			fixture.Check(b, err)
			fixture.Check(b, unix.Close(counter))
			sum += float64(binary.NativeEndian.Uint64(value[:]))
		}
		return sum
	}
}

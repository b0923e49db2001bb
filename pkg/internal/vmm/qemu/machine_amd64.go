package qemu

import (
	"fmt"
	"time"
)

const (
	programName    = "qemu-system-x86_64"
	packageName    = "qemu-system-x86"
	machineOptions = "microvm,acpi=on,x-option-roms=off,rtc=on"
	// firmware needs no option ROM to start a kernel. SeaBIOS does, and is the
	// default everywhere but in Debian 12.
	firmware = "qboot.rom"
	// cpuModel is x86-64-v2, which current distributions require. Wider
	// vector instructions are slower to emulate than the loops they replace.
	// Without arat the guest cannot stop its tick, and is never idle. Its
	// reserve of memory needs pdpe1gb.
	cpuModel = "qemu64,+ssse3,+sse4.1,+sse4.2,+popcnt,+rdrand,+arat,+pdpe1gb"
	// addressBits is fixed under emulation.
	addressBits = 40
)

func kernelArgs() []string {
	return []string{
		"reboot=t", "pci=off", "mitigations=off",
		// The time-stamp counter runs at the host's rate. Under emulation the
		// guest's own calibration is slow, and can fail.
		"tsc=reliable", fmt.Sprintf("tsc_early_khz=%d", measureKHz()),
		// QEMU 7.2 can leave garbage in the flags after cmpxchg16b, which the
		// kernel's allocator uses. An interrupt just then is a double fault.
		"clearcpuid=cx16",
	}
}

func measureKHz() uint64 {
	const span = 20 * time.Millisecond
	startTicks, start := sampleCounter()
	time.Sleep(span)
	endTicks, end := sampleCounter()
	return (endTicks - startTicks) * uint64(time.Millisecond) / uint64(end.Sub(start))
}

// sampleCounter reads the counter and the clock at the same moment. Of several
// tries it keeps the tightest, since any one may be preempted.
func sampleCounter() (ticks uint64, at time.Time) {
	tightest := ^uint64(0)
	for range 16 {
		before, now, after := readCounter(), time.Now(), readCounter()
		if gap := after - before; gap < tightest {
			tightest, ticks, at = gap, before+gap/2, now
		}
	}
	return ticks, at
}

func readCounter() uint64

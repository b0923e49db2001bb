package vmm

import (
	"cmp"
	"fmt"
)

// A VM is far larger than the memory that its guest starts with. The guest's kernel parks
// the rest, the reserve, in 1 GiB huge pages as it boots, and the agent frees those as
// they are needed. Without that the kernel would write a map of all pages, a 64th of the VM.
//
// Both VMMs put a VM's first 3 GiB at address zero, and the rest from 4 GiB. Huge pages
// do not fit between kernel and initramfs, which lie at the two ends of the first part, so
// the guest is told to leave that stretch alone.
const (
	lowMiB    = 3 << 10
	lowEndMiB = 128
	// The kernel sets a map aside even for the reserve, from the top of the memory, and frees
	// it untouched. mapShare is a little more than that, and earlyMiB is for its other tables.
	mapShare = 62
	earlyMiB = 32
)

// SetMemory sizes the machine for a guest that starts with at least startMiB.
func (m *Machine) SetMemory(startMiB, reserveGiB int64) {
	if m.MemoryMiB, m.ReserveGiB = startMiB, reserveGiB; reserveGiB > 0 {
		topMiB := max(startMiB-2*lowEndMiB, (reserveGiB<<10)/mapShare+earlyMiB)
		m.MemoryMiB = lowMiB + topMiB + reserveGiB<<10
	}
}

// reserveArgs are the guest kernel's arguments for the reserve.
func (m Machine) reserveArgs() []string {
	if m.ReserveGiB == 0 {
		return nil
	}
	return []string{
		fmt.Sprintf("memmap=%dM$%dM", lowMiB-2*lowEndMiB, lowEndMiB),
		"hugepagesz=1G", fmt.Sprintf("hugepages=%d", m.ReserveGiB), "hugetlb_free_vmemmap=on",
		// These tables would grow with the reserve. They get their sizes for 2 GiB.
		"dhash_entries=262144", "ihash_entries=131072", "mhash_entries=4096", "mphash_entries=4096", "thash_entries=16384", "uhash_entries=1024",
	}
}

// AddressableMiB returns the largest [Machine.MemoryMiB] on a host whose CPU has so many
// bits of physical address.
func (t Traits) AddressableMiB(hostBits int) int64 {
	// Devices have the GiB below 4 GiB, and on Firecracker those from 256 to 512.
	// A slot of KVM's must be smaller than 8 TiB.
	const gapMiB, farGapMiB, mostBits = 1 << 10, 256 << 10, 43
	endMiB := int64(1) << (min(cmp.Or(t.AddressBits, hostBits), mostBits) - 20)
	return min(endMiB, farGapMiB) + max(0, endMiB-2*farGapMiB) - gapMiB
}

// MostMiB returns the most memory, the reserve included, that a guest can be given there.
func (t Traits) MostMiB(hostBits int) int64 {
	// One GiB is for rounding the reserve up.
	return (t.AddressableMiB(hostBits) - lowMiB - earlyMiB - 1<<10) / (mapShare + 1) * mapShare
}

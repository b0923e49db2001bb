// Package vmm is the seam between csbx and a virtual machine monitor. It
// offers only what Firecracker has, so that all above it is the same for both.
package vmm

import (
	"context"
	"io"
	"os"
	"slices"
	"strings"

	"github.com/csbx/csbx/pkg/protocol"
	"github.com/csbx/csbx/pkg/protocol/guestboot"
)

// MaxCPUs is the most vCPUs that a VM can have, which is Firecracker's limit.
const MaxCPUs = 32

// Driver holds all that differs between VMMs.
type Driver interface {
	// Traits does not look at the host.
	Traits() Traits
	// Program returns the path of the VMM, whose snapshots suit only itself, or
	// says what the host lacks to run it.
	Program() (string, error)

	// Boot starts a VM. Its guest is usable after [Process.AwaitReady]. The caller is
	// root, has a mount namespace of its own, and is in the tap's network namespace.
	Boot(ctx context.Context, config Config) (VM, error)
	// Restore is Boot from the snapshot in a directory, which it cannot change.
	Restore(ctx context.Context, config Config, dir string) (VM, error)

	Checkpointer
}

// Traits are the fixed facts about a VMM.
type Traits struct {
	// OverheadMiB is the most that it needs on top of the guest's memory.
	OverheadMiB int64
	// CommitsMemory says that a host with strict overcommit charges it for all of a VM's.
	CommitsMemory bool
	// AddressBits are those of a guest's physical addresses, if not the host's.
	AddressBits int
	// Emulated says that it needs no KVM, and is no security boundary.
	Emulated bool
	// BootRemedy is the advice for a guest that does not come up.
	BootRemedy string
}

// VM is a running virtual machine.
type VM interface {
	Connector
	// Snapshot writes [StateFile] and [MemoryFile] to a directory. The VM must
	// have been booted, and is good for nothing after.
	Snapshot(ctx context.Context, dir string) error
	// Saver takes over the files of a [Checkpointer], with which a caller that
	// has given up root can save the VM once.
	Saver(files SaverFiles) (Saver, error)
	// Process is the VMM's process.
	Process() *Process
}

// Connector leads to a guest that waits for its host.
type Connector interface {
	// Connect returns the host's end of a port, once. The caller closes it.
	Connect(ctx context.Context, port protocol.Port) (*os.File, error)
}

// The files of a snapshot.
const (
	StateFile  = "state"
	MemoryFile = "memory"
	// DiskFile is the VM's disk as it was then. No driver reads or writes it.
	DiskFile = "disk"
)

// Machine is what a guest can tell of its VM, and so what a snapshot fixes.
type Machine struct {
	Kernel     string `json:"kernel"`
	Initramfs  string `json:"initramfs"`
	KernelArgs string `json:"kernelArgs,omitempty"`
	MemoryMiB  int64  `json:"memoryMiB"`
	CPUs       int    `json:"cpus"`
	// ReserveGiB is a part of MemoryMiB. [Machine.SetMemory] sets both.
	ReserveGiB int64 `json:"reserveGiB,omitempty"`
	// A VM has at most one disk: a scratch disk, or the read-only file with
	// its kernel's modules.
	Disk    *Disk  `json:"disk,omitempty"`
	Modules string `json:"modules,omitempty"`
}

// Disk is the size and the speed limit of a disk. A zero rate is no limit.
type Disk struct {
	Bytes          int64 `json:"bytes"`
	BytesPerSecond int64 `json:"bytesPerSecond"`
	IOPS           int64 `json:"iops"`
}

// Config describes one VM.
type Config struct {
	Machine
	// DiskPath is the file behind Machine.Disk, which User owns.
	DiskPath string
	// User is the uid and gid that the VMM runs as.
	User int
	// WorkDir is an empty directory that only root can reach, and that vanishes
	// with the caller's mount namespace.
	WorkDir string
	// Log, if set, gets the guest's console and the VMM's messages.
	Log io.Writer
}

// GuestMAC is the address of the VM's NIC. It never appears on a network.
const GuestMAC = "02:63:73:62:78:00"

// CommandLine returns the guest kernel's arguments, around those of a driver.
func (c Config) CommandLine(transport protocol.Transport, driverArgs ...string) string {
	args := []string{
		"console=ttyS0", "quiet", "panic=-1", "oops=panic",
		// Containers make and remove namespaces, cgroups and mounts, and each
		// would wait out a grace period.
		"rcupdate.rcu_expedited=1",
		// There is no such hardware to probe for, and no need for self-tests.
		"i8042.noaux", "i8042.nokbd", "8250.nr_uarts=1", "swiotlb=noforce",
		"cryptomgr.notests", "no_timer_check", "nowatchdog",
		// A snapshot's pages stay shared for as long as nothing moves them.
		"transparent_hugepage=madvise",
		// The agent takes stolen time out of CPU time, so a kernel that can must not do so too.
		"no-steal-acc",
		protocol.TransportVariable + "=" + string(transport),
	}
	if c.Disk != nil {
		args = append(args, protocol.ScratchVariable+"=1")
	}
	if c.Modules != "" {
		args = append(args, guestboot.ModulesVariable+"=1")
	}
	// After the reserve's, an operator's hugepages= would mean pages of its size.
	return strings.Join(slices.Concat(args, driverArgs, strings.Fields(c.KernelArgs), c.reserveArgs()), " ")
}

package helper

import (
	"errors"
	"os"
	"runtime"
	"slices"
	"syscall"

	"golang.org/x/sys/unix"
	"kernel.org/pub/linux/libs/security/libcap/cap"
	"kernel.org/pub/linux/libs/security/libcap/psx"

	"github.com/csbx/csbx/pkg/internal/steps"
	"github.com/csbx/csbx/pkg/internal/thread"
)

// User says who a helper runs as. None has supplementary groups.
type User int

const (
	// Sandbox is [Identity.Sandbox], as every uid and gid.
	Sandbox User = iota
	// EffectiveOwner has [Identity.Owner] as its effective ids. The real ones stay the
	// sandbox's, so the owner cannot signal it.
	EffectiveOwner
	// FileOwner is Sandbox, but that one thread acts on files as [Identity.Owner], and
	// alone has the capabilities. It is that of the goroutine that calls [Self.Confine].
	FileOwner
	// Root stays uid 0, which gives it nothing beyond its capabilities.
	Root
)

// IDs are a user and a group.
type IDs struct{ UID, GID int }

// Identity is the numbers for a policy's [User].
type Identity struct {
	// Sandbox is a uid and gid that own no file.
	Sandbox int
	Owner   IDs
	// NoCapabilities is for a job that can do without the policy's.
	NoCapabilities bool
}

// toConfine are the capabilities that [Self.Confine] needs for [Root].
var toConfine = []cap.Value{cap.SYS_ADMIN, cap.SYS_CHROOT, cap.SETPCAP}

// narrowBound takes from the calling thread, and so from a helper that it starts, all
// that the helper never needs. The helper would have to stop all its threads for each.
func (p Policy) narrowBound() error {
	for value := range cap.MaxBits() {
		if !slices.Contains(p.Capabilities, int(value)) && !slices.Contains(toConfine, value) {
			if err := unix.Prctl(unix.PR_CAPBSET_DROP, uintptr(value), 0, 0, 0); err != nil {
				return os.NewSyscallError("prctl", err)
			}
		}
	}
	return nil
}

// needsLibcap is false where the change of user is enough, which clears all capabilities.
// Otherwise each thread must set its own, and the helper needs mount and pid namespaces.
func (p Policy) needsLibcap() bool {
	return p.User == Root || p.User == EffectiveOwner || p.User == Sandbox && len(p.Capabilities) > 0
}

// become closes proc, which is from rootWithProc if [Policy.needsLibcap].
func (p Policy) become(id Identity, proc int) error {
	user, keep := id.Sandbox, p.Capabilities
	if p.User == Root {
		user = 0
	} else if user == 0 {
		return errors.New("the sandbox's user is root")
	}
	effective := IDs{user, user}
	if p.User == EffectiveOwner {
		effective = id.Owner
	}
	if id.NoCapabilities {
		keep = nil
	}
	// Package syscall changes every thread, which unix.Setgroups does not.
	setUser := func() error { return syscall.Setresuid(user, effective.UID, user) }
	err := steps.InOrder(
		steps.To("drop groups", func() error { return syscall.Setgroups(nil) }),
		steps.To("change group", func() error { return syscall.Setresgid(user, effective.GID, user) }))
	switch {
	case err != nil:
		return err
	case p.needsLibcap():
		defer unix.Close(proc)
		return thread.Dispose(func() error { return becomeCapable(proc, user, effective.UID, keep) })
	case p.User == FileOwner:
		runtime.LockOSThread()
		return steps.InOrder(
			steps.To("keep capabilities", func() error { return unix.Prctl(unix.PR_SET_KEEPCAPS, 1, 0, 0, 0) }),
			steps.To("change user", setUser),
			steps.To("take the owner's ids", func() error { return takeFileIDs(id.Owner, keep) }),
			steps.To("drop capabilities", func() error { return setCapabilities(keep...) }))
	}
	return os.NewSyscallError("setresuid", setUser())
}

// becomeCapable changes every thread. libcap finds them under /proc, which the helper
// must not keep, so only the calling thread gets a root that has it.
func becomeCapable(proc, user, effective int, keep []int) error {
	// No later change of uid gives or takes a capability. The file server takes on its
	// callers' uids, whose permissions the guest's kernel has checked.
	const bits = cap.SecbitNoSetUIDFixup | cap.SecbitNoSetUIDFixupLocked | cap.SecbitNoRoot | cap.SecbitNoRootLocked
	set := cap.NewSet()
	for _, value := range keep {
		if err := errors.Join(set.SetFlag(cap.Permitted, true, cap.Value(value)), set.SetFlag(cap.Effective, true, cap.Value(value))); err != nil {
			return err
		}
	}
	return steps.InOrder(
		steps.To("unshare the root", func() error { return unix.Unshare(unix.CLONE_FS) }),
		steps.To("find the threads", func() error { return chroot(proc) }),
		steps.To("set the securebits", bits.Set),
		steps.To("bound the capabilities", func() error { return cap.DropBound(toConfine...) }),
		steps.To("change user", func() error {
			if _, _, errno := psx.Syscall3(unix.SYS_SETRESUID, uintptr(user), uintptr(effective), uintptr(user)); errno != 0 {
				return errno
			}
			return nil
		}),
		steps.To("drop capabilities", set.SetProc))
}

func takeFileIDs(owner IDs, keep []int) error {
	if err := setCapabilities(append([]int{unix.CAP_SETUID, unix.CAP_SETGID}, keep...)...); err != nil {
		return err
	}
	// A FUSE mount without allow_other admits only the ids of who made it, which are
	// root's if the runtime could open it. The raw calls change only this thread.
	if errors.Is(unix.Fstatat(unix.AT_FDCWD, "", &unix.Stat_t{}, unix.AT_EMPTY_PATH), unix.EACCES) {
		_, _, _ = unix.RawSyscall(unix.SYS_SETRESGID, 0, 0, 0)
		_, _, _ = unix.RawSyscall(unix.SYS_SETRESUID, 0, 0, 0)
	}
	// These calls tell of no failure, but return the id that was in force.
	_, _ = unix.Setfsgid(owner.GID), unix.Setfsuid(owner.UID)
	gid, _ := unix.SetfsgidRetGid(owner.GID)
	uid, _ := unix.SetfsuidRetUid(owner.UID)
	if (IDs{uid, gid}) != owner {
		return errors.New("the kernel refuses them")
	}
	return nil
}

// setCapabilities changes only the calling thread, and takes numbers below 32.
func setCapabilities(capabilities ...int) error {
	var sets [2]unix.CapUserData
	for _, capability := range capabilities {
		sets[0].Permitted |= 1 << capability
	}
	sets[0].Effective = sets[0].Permitted
	return os.NewSyscallError("capset", unix.Capset(&unix.CapUserHeader{Version: unix.LINUX_CAPABILITY_VERSION_3}, &sets[0]))
}

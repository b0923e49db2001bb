package profile

import (
	"github.com/opencontainers/runtime-spec/specs-go"
	"golang.org/x/sys/unix"
)

const (
	auditArch = unix.AUDIT_ARCH_X86_64
	specArch  = specs.ArchX86_64
	// newestCall is the newest call that the built-in profiles took into account.
	newestCall = unix.SYS_FCHMODAT2
	// firstForeignCall is where the numbers of the x32 ABI start.
	firstForeignCall = 0x40000000
)

package events

import (
	seccomp "github.com/seccomp/libseccomp-golang"
	"golang.org/x/sys/unix"
)

const x32Bit = 0x40000000

// numbering returns the table that a call's number is from, and its label.
func numbering(auditArch uint32, number int32) (seccomp.ScmpArch, string) {
	switch {
	case auditArch == unix.AUDIT_ARCH_I386:
		return seccomp.ArchX86, "i386"
	case number >= x32Bit:
		return seccomp.ArchX32, "x32"
	}
	return seccomp.ArchAMD64, ""
}

// Package guestboot holds the names that the host shares with the guest's init,
// which is too small to import the protocol.
package guestboot

const (
	// ModulesFile is the disk with the kernel's modules. It lies beside the initramfs.
	ModulesFile = "modules.img"
	// ModulesVariable is the kernel argument that says that the VM has that disk.
	ModulesVariable = "CSBX_MODULES"
	// ModulesDir is where the guest mounts it.
	ModulesDir = "/lib/modules"
)

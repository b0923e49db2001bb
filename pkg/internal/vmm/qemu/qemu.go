// Package qemu runs VMs on QEMU's microvm machine under software emulation,
// for hosts without KVM. QEMU does not count emulation as a security boundary.
package qemu

import (
	"context"
	"errors"
	"fmt"
	"os"
	"os/exec"
	"strconv"
	"syscall"

	"golang.org/x/sys/unix"

	"github.com/csbx/csbx/pkg/internal/failure"
	"github.com/csbx/csbx/pkg/internal/network"
	"github.com/csbx/csbx/pkg/internal/vmm"
	"github.com/csbx/csbx/pkg/protocol"
)

// codeCacheMiB holds translated guest code. QEMU's default is 1 GiB.
const codeCacheMiB = 256

// Driver is the [vmm.Driver] for QEMU.
type Driver struct{}

// Traits implements [vmm.Driver].
func (Driver) Traits() vmm.Traits {
	return vmm.Traits{
		OverheadMiB: codeCacheMiB + 128, AddressBits: addressBits, Emulated: true,
		BootRemedy: "check the guest's kernel and initramfs, or raise boot_timeout",
	}
}

// Program implements [vmm.Driver]. It looks on the PATH, and where Debian installs QEMU.
func (Driver) Program() (string, error) {
	for _, name := range []string{programName, "/usr/bin/" + programName} {
		if program, err := exec.LookPath(name); err == nil {
			return program, nil
		}
	}
	return "", failure.WithRemedy(fmt.Errorf("%s is not installed", programName), "install the package "+packageName)
}

// Boot implements [vmm.Driver].
func (d Driver) Boot(_ context.Context, config vmm.Config) (vmm.VM, error) {
	v, err := d.start(config, false)
	if err != nil {
		return nil, err
	}
	return v, nil
}

type vm struct {
	process *vmm.Process
	memory  *os.File
	qmp     qmp
	ports   map[protocol.Port]*os.File
}

// Process implements [vmm.VM].
func (v *vm) Process() *vmm.Process { return v.process }

// Connect implements [vmm.VM]. A serial port is the same for every session.
func (v *vm) Connect(_ context.Context, port protocol.Port) (*os.File, error) {
	raw, err := v.ports[port].SyscallConn()
	if err != nil {
		return nil, err
	}
	var fd int
	controlErr := raw.Control(func(kept uintptr) { fd, err = unix.FcntlInt(kept, unix.F_DUPFD_CLOEXEC, 0) })
	if err := errors.Join(controlErr, err); err != nil {
		return nil, err
	}
	return os.NewFile(uintptr(fd), v.ports[port].Name()), nil
}

func (v *vm) close() {
	for _, file := range []*os.File{v.memory, v.qmp.socket, v.ports[protocol.PortControl], v.ports[protocol.PortFiles]} {
		file.Close()
	}
}

// start runs QEMU, to boot or to wait for a snapshot's state.
func (d Driver) start(config vmm.Config, restoring bool) (*vm, error) {
	program, err := d.Program()
	if err != nil {
		return nil, err
	}
	v := &vm{ports: map[protocol.Port]*os.File{}}
	c := &command{Cmd: exec.Command(program)}
	defer c.closeFiles()
	err = errors.Join(v.addMachine(c, config, restoring), v.addStreams(c), addNIC(c), addDisk(c, config), addModules(c, config))
	if err == nil {
		c.Dir = "/"
		c.SysProcAttr = &syscall.SysProcAttr{
			Credential: &syscall.Credential{Uid: uint32(config.User), Gid: uint32(config.User), Groups: []uint32{}},
			// It has the tap as a descriptor, and needs no network besides.
			Cloneflags: unix.CLONE_NEWNS | unix.CLONE_NEWNET | unix.CLONE_NEWIPC | unix.CLONE_NEWPID | unix.CLONE_NEWUTS,
		}
		v.process, err = vmm.StartProcess("QEMU", c.Cmd, config.Log)
	}
	if err != nil {
		v.close()
		return nil, err
	}
	go func() {
		<-v.process.Done()
		v.close()
	}()
	return v, nil
}

func (v *vm) addMachine(c *command, config vmm.Config, restoring bool) (err error) {
	if v.memory, err = newMemory(config.MemoryMiB); err != nil {
		return err
	}
	memory, memoryErr := c.open(fmt.Sprintf("/proc/self/fd/%d", v.memory.Fd()), os.O_RDWR)
	kernel, kernelErr := c.open(config.Kernel, os.O_RDONLY)
	initramfs, initramfsErr := c.open(config.Initramfs, os.O_RDONLY)
	c.add(
		"-nodefaults", "-no-user-config", "-no-reboot", "-display", "none", "-serial", "stdio",
		"-sandbox", "on,obsolete=deny,elevateprivileges=deny,spawn=deny,resourcecontrol=deny",
		"-machine", machineOptions+",memory-backend=ram", "-bios", firmware, "-cpu", cpuModel, "-smp", strconv.Itoa(config.CPUs),
		// With a thread for each vCPU, QEMU 7.2 runs stale code while the guest's kernel patches itself.
		"-accel", fmt.Sprintf("tcg,thread=single,tb-size=%d", codeCacheMiB),
		"-m", fmt.Sprintf("%dM", config.MemoryMiB),
		"-object", fmt.Sprintf("memory-backend-file,id=ram,size=%dM,share=on,mem-path=%s", config.MemoryMiB, memory),
		"-kernel", kernel, "-initrd", initramfs,
		"-global", "virtio-mmio.force-legacy=false",
		"-device", "virtio-balloon-device,free-page-reporting=on",
	)
	if restoring {
		c.add("-incoming", "defer")
	} else {
		c.add("-append", config.CommandLine(protocol.TransportSerial, kernelArgs()...))
	}
	return errors.Join(memoryErr, kernelErr, initramfsErr)
}

func (v *vm) addStreams(c *command) (err error) {
	if v.qmp.socket, err = c.addSocket("qmp"); err != nil {
		return err
	}
	c.add("-mon", "chardev=qmp,mode=control", "-device", "virtio-serial-device,max_ports=3")
	for _, port := range []protocol.Port{protocol.PortControl, protocol.PortFiles} {
		id := fmt.Sprintf("port%d", port)
		if v.ports[port], err = c.addSocket(id); err != nil {
			return err
		}
		c.add("-device", fmt.Sprintf("virtserialport,chardev=%s,nr=%d", id, port))
	}
	return nil
}

func addNIC(c *command) error {
	tap, err := network.OpenTap()
	if err != nil {
		return err
	}
	c.add("-netdev", fmt.Sprintf("tap,id=nic,fd=%d", c.pass(tap)), "-device", "virtio-net-device,netdev=nic,mac="+vmm.GuestMAC)
	return nil
}

func addDisk(c *command, config vmm.Config) error {
	if config.Disk == nil {
		return nil
	}
	path, err := c.open(config.DiskPath, os.O_RDWR)
	// By default QEMU stops the VM when the host's disk is full.
	c.add(
		"-drive", fmt.Sprintf("id=scratch,if=none,format=raw,cache=unsafe,werror=report,file.locking=off,file=%s,throttling.bps-total=%d,throttling.iops-total=%d",
			path, config.Disk.BytesPerSecond, config.Disk.IOPS),
		"-device", "virtio-blk-device,drive=scratch",
	)
	return err
}

func addModules(c *command, config vmm.Config) error {
	if config.Modules == "" {
		return nil
	}
	path, err := c.open(config.Modules, os.O_RDONLY)
	c.add("-drive", "id=modules,if=none,format=raw,read-only=on,file.locking=off,file="+path, "-device", "virtio-blk-device,drive=modules")
	return err
}

// command is QEMU's command line. QEMU's user can reach none of csbx's
// directories, so it inherits all that it needs as descriptors.
type command struct{ *exec.Cmd }

func (c *command) add(args ...string) { c.Args = append(c.Args, args...) }

// pass takes over a file, and returns its number in QEMU.
func (c *command) pass(file *os.File) int {
	c.ExtraFiles = append(c.ExtraFiles, file)
	return 2 + len(c.ExtraFiles)
}

// open returns the path by which QEMU can open a file.
func (c *command) open(path string, flag int) (string, error) {
	file, err := os.OpenFile(path, flag, 0)
	if err != nil {
		return "", err
	}
	return fmt.Sprintf("/proc/self/fd/%d", c.pass(file)), nil
}

// addSocket adds a character device, and returns the other end of it.
func (c *command) addSocket(id string) (*os.File, error) {
	pair, err := unix.Socketpair(unix.AF_UNIX, unix.SOCK_STREAM|unix.SOCK_CLOEXEC|unix.SOCK_NONBLOCK, 0)
	if err != nil {
		return nil, os.NewSyscallError("socketpair", err)
	}
	c.add("-chardev", fmt.Sprintf("socket,id=%s,fd=%d", id, c.pass(os.NewFile(uintptr(pair[1]), id))))
	return os.NewFile(uintptr(pair[0]), id), nil
}

func (c *command) closeFiles() {
	for _, file := range c.ExtraFiles {
		file.Close()
	}
}

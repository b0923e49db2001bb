// Package firecracker runs VMs on Firecracker, under its jailer.
package firecracker

import (
	"context"
	"errors"
	"fmt"
	"net"
	"os"
	"os/exec"
	"path/filepath"

	"github.com/firecracker-microvm/firecracker-go-sdk/client/models"
	"github.com/firecracker-microvm/firecracker-go-sdk/client/operations"

	"github.com/csbx/csbx/pkg/internal/failure"
	"github.com/csbx/csbx/pkg/internal/network"
	"github.com/csbx/csbx/pkg/internal/vmm"
	"github.com/csbx/csbx/pkg/protocol"
)

const (
	// InstallDir is where a download goes, unless firecracker_dir is set.
	InstallDir = "/usr/local/bin"

	guestCID = 3
)

// Driver is the [vmm.Driver] for Firecracker.
type Driver struct {
	// Dir holds firecracker and jailer. Without it they are looked for on the PATH,
	// and in [InstallDir].
	Dir string
}

// Traits implements [vmm.Driver].
func (Driver) Traits() vmm.Traits {
	return vmm.Traits{
		OverheadMiB: 32, CommitsMemory: true,
		BootRemedy: "this host's KVM may not run stock kernels: use another host, raise boot_timeout, or choose emulation with --vmm qemu",
	}
}

// Program implements [vmm.Driver].
func (d Driver) Program() (string, error) {
	program, _, err := d.programs()
	if err != nil {
		return "", err
	}
	kvm, err := os.OpenFile("/dev/kvm", os.O_RDWR, 0)
	if err != nil {
		return "", fmt.Errorf("KVM is not available (%w); enable virtualization on this host, or choose emulation with --vmm qemu", err)
	}
	return program, kvm.Close()
}

func (d Driver) programs() (firecracker, jailer string, err error) {
	if firecracker, err = Find(d.Dir, "firecracker"); err == nil {
		jailer, err = Find(d.Dir, "jailer")
	}
	return firecracker, jailer, err
}

// Find returns the path of firecracker or of jailer, as a [Driver] finds it.
func Find(dir, name string) (string, error) {
	candidates, place := []string{name, filepath.Join(InstallDir, name)}, "on the PATH"
	if dir != "" {
		candidates, place = []string{filepath.Join(dir, name)}, "in "+dir
	}
	for _, candidate := range candidates {
		if path, err := exec.LookPath(candidate); err == nil {
			return filepath.Abs(path)
		}
	}
	return "", failure.WithRemedy(fmt.Errorf("there is no %s %s", name, place),
		"run `csbx-runtime install`, set firecracker_dir to Firecracker "+MinimumVersion+" or later, or choose emulation with --vmm qemu")
}

// Boot implements [vmm.Driver].
func (d Driver) Boot(ctx context.Context, config vmm.Config) (vmm.VM, error) {
	files := []jailFile{{name: "kernel", source: config.Kernel}, {name: "initramfs", source: config.Initramfs}}
	return d.start(ctx, config, files, func(v *vm) error { return v.boot(ctx, config) })
}

// Restore implements [vmm.Driver].
func (d Driver) Restore(ctx context.Context, config vmm.Config, dir string) (vmm.VM, error) {
	files := []jailFile{
		{name: vmm.StateFile, source: filepath.Join(dir, vmm.StateFile)},
		{name: vmm.MemoryFile, source: filepath.Join(dir, vmm.MemoryFile)},
	}
	return d.start(ctx, config, files, func(v *vm) error { return v.api.loadSnapshot(ctx) })
}

func (d Driver) start(ctx context.Context, config vmm.Config, files []jailFile, configure func(*vm) error) (vmm.VM, error) {
	if config.Disk != nil {
		files = append(files, jailFile{name: diskName, source: config.DiskPath, writable: true})
	}
	if config.Modules != "" {
		files = append(files, jailFile{name: modulesName, source: config.Modules})
	}
	jail, err := d.startJail(ctx, config, files)
	if err != nil {
		return nil, err
	}
	v := &vm{jail: jail, api: newAPI(jail.dial)}
	defer v.api.close()
	if err = v.api.checkVersion(ctx); err == nil {
		err = configure(v)
	}
	if err != nil {
		return nil, jail.process.Abandon(err)
	}
	return v, nil
}

type vm struct {
	*jail
	api *api
	// lostDirtyLog says that Firecracker may have forgotten pages that no snapshot holds.
	lostDirtyLog bool
}

// Process implements [vmm.VM].
func (v *vm) Process() *vmm.Process { return v.process }

// Connect implements [vmm.VM].
func (v *vm) Connect(ctx context.Context, port protocol.Port) (*os.File, error) {
	conn, err := v.dial(ctx, vsockName)
	if err != nil {
		return nil, err
	}
	return joinPort(ctx, conn, port)
}

// joinPort takes over a connection to the VM's vsock.
func joinPort(ctx context.Context, conn *net.UnixConn, port protocol.Port) (*os.File, error) {
	defer conn.Close()
	if err := openPort(ctx, conn, port); err != nil {
		return nil, fmt.Errorf("connect to vsock port %d: %w", port, err)
	}
	return conn.File()
}

func (v *vm) boot(ctx context.Context, config vmm.Config) error {
	ops := v.api.ops
	_, machineErr := ops.PutMachineConfiguration(operations.NewPutMachineConfigurationParamsWithContext(ctx).
		WithBody(&models.MachineConfiguration{
			MemSizeMib: &config.MemoryMiB, VcpuCount: new(int64(config.CPUs)),
			// With it, a template or a checkpoint takes only the pages that were written.
			TrackDirtyPages: true,
		}))
	_, kernelErr := ops.PutGuestBootSource(operations.NewPutGuestBootSourceParamsWithContext(ctx).
		WithBody(&models.BootSource{
			KernelImagePath: new("kernel"), InitrdPath: "initramfs",
			BootArgs: config.CommandLine(protocol.TransportVsock, "reboot=k", "pci=off"),
		}))
	_, vsockErr := ops.PutGuestVsock(operations.NewPutGuestVsockParamsWithContext(ctx).
		WithBody(&models.Vsock{GuestCid: new(int64(guestCID)), UdsPath: new(vsockName)}))
	_, nicErr := ops.PutGuestNetworkInterfaceByID(operations.NewPutGuestNetworkInterfaceByIDParamsWithContext(ctx).
		WithIfaceID("nic").
		WithBody(&models.NetworkInterface{IfaceID: new("nic"), HostDevName: new(network.TapName), GuestMac: vmm.GuestMAC}))
	devicesErr := errors.Join(v.addDisk(ctx, config.Machine), v.api.addBalloon(ctx))
	if err := errors.Join(machineErr, kernelErr, vsockErr, nicErr, devicesErr); err != nil {
		return explain("configure the VM", err)
	}
	_, err := ops.CreateSyncAction(operations.NewCreateSyncActionParamsWithContext(ctx).
		WithInfo(&models.InstanceActionInfo{ActionType: new(models.InstanceActionInfoActionTypeInstanceStart)}))
	return explain("start the VM", err)
}

func (v *vm) addDisk(ctx context.Context, machine vmm.Machine) error {
	perSecond := func(rate int64) *models.TokenBucket {
		return &models.TokenBucket{Size: &rate, RefillTime: new(int64(1000))}
	}
	drive := &models.Drive{DriveID: new(modulesName), IsReadOnly: new(machine.Disk == nil), IsRootDevice: new(false)}
	if disk := machine.Disk; disk != nil {
		drive.DriveID = new(diskName)
		drive.RateLimiter = &models.RateLimiter{Bandwidth: perSecond(disk.BytesPerSecond), Ops: perSecond(disk.IOPS)}
	} else if machine.Modules == "" {
		return nil
	}
	drive.PathOnHost = drive.DriveID
	_, err := v.api.ops.PutGuestDriveByID(operations.NewPutGuestDriveByIDParamsWithContext(ctx).WithDriveID(*drive.DriveID).WithBody(drive))
	return err
}

// Snapshot implements [vmm.VM]. Firecracker writes into its jail, from where
// the files are copied, so that it never has a way to change a template.
func (v *vm) Snapshot(ctx context.Context, dir string) error {
	defer v.api.close()
	if err := v.api.saveSnapshot(ctx, "Diff", vmm.StateFile, vmm.MemoryFile); err != nil {
		return fmt.Errorf("snapshot the VM: %w", err)
	}
	v.process.Kill()
	return errors.Join(v.moveOut(vmm.StateFile, dir), v.moveOut(vmm.MemoryFile, dir))
}

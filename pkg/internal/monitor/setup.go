package monitor

import (
	"cmp"
	"context"
	"fmt"
	"os"

	"golang.org/x/sys/unix"

	"github.com/csbx/csbx/pkg/internal/egress"
	"github.com/csbx/csbx/pkg/internal/fileserver"
	"github.com/csbx/csbx/pkg/internal/helper"
	"github.com/csbx/csbx/pkg/internal/network"
	"github.com/csbx/csbx/pkg/internal/vmm"
	"github.com/csbx/csbx/pkg/protocol"
)

// setUp starts the helpers and the guest, and then gives up root.
func (m *monitor) setUp(self *helper.Self) (err error) {
	// Files get the modes that this package asks for, whatever the engine's mask.
	unix.Umask(0o022)
	config := vmm.Config{Machine: m.config.Machine, User: m.config.User + 1, DiskPath: m.config.DiskPath, WorkDir: m.config.Dir}
	if err := mountWorkDir(config.WorkDir); err != nil {
		return err
	}
	control := self.Files.One(helper.FileListener)
	m.files, err = fileserver.Launch(helper.Options{}, control, m.config.User)
	if control.Close(); err != nil {
		return err
	}
	if err := m.openNetwork(config.User); err != nil {
		return err
	}
	if config.Disk != nil {
		// The VM keeps the disk open, so its space is free when the VM ends.
		defer os.Remove(config.DiskPath)
		if err := createScratchDisk(config); err != nil {
			return err
		}
	}
	if disk := cmp.Or(config.DiskPath, config.Modules); disk != "" {
		// A checkpoint needs it when the name has gone, or leads to a later release's.
		if m.disk, err = os.Open(disk); err != nil {
			return err
		}
	}
	if m.config.ConsolePath != "" {
		if config.Log, err = os.OpenFile(m.config.ConsolePath, os.O_WRONLY|os.O_CREATE|os.O_TRUNC, 0o600); err != nil {
			return err
		}
	}
	clockSteps, err := watchHostClock()
	if err != nil {
		return err
	}
	if err := m.startGuest(config); err != nil {
		return err
	}
	go m.keepClock(clockSteps)
	if config.Disk != nil {
		if err := os.Remove(config.DiskPath); err != nil {
			return err
		}
	}
	return self.Confine(helper.Identity{Sandbox: m.config.User})
}

// mountWorkDir covers the state directory with a tmpfs that only this mount
// namespace sees. Jails are made there, so no crash can leave one behind.
func mountWorkDir(dir string) error {
	if err := unix.Mount("", "/", "", unix.MS_REC|unix.MS_SLAVE, ""); err != nil {
		return fmt.Errorf("keep the sandbox's mounts from the host: %w", err)
	}
	if err := unix.Mount("csbx", dir, "tmpfs", unix.MS_NOSUID, "mode=700"); err != nil {
		return fmt.Errorf("mount a directory for the jail: %w", err)
	}
	return nil
}

func (m *monitor) openNetwork(vmmUser int) (err error) {
	config := network.Config{
		VMMUser:    vmmUser,
		ProxyUser:  m.config.User,
		Accept:     m.config.Egress.Accept,
		OnLost:     m.lose,
		Restored:   m.config.CheckpointDir != "",
		OpenStream: m.openStream,
		OnDenied:   m.recorder.Event,
		Configure: func(ctx context.Context, wanted protocol.Network) error {
			_, err := call(ctx, m, protocol.ConfigureNetwork, wanted)
			return err
		},
	}
	if m.config.Egress.Filtered {
		if config.Policy, err = egress.Parse(m.config.Egress.Allow); err != nil {
			return err
		}
	}
	if m.config.Egress.FromHost {
		config.Uplink = fmt.Sprintf("/proc/%d/ns/net", m.config.Creator)
	}
	m.network, err = network.Open(config)
	return err
}

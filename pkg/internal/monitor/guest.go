package monitor

import (
	"context"
	"crypto/rand"
	"errors"
	"fmt"
	"path/filepath"
	"time"

	"github.com/sirupsen/logrus"

	"github.com/csbx/csbx/pkg/internal/vmm"
	"github.com/csbx/csbx/pkg/internal/vmm/drivers"
	"github.com/csbx/csbx/pkg/internal/vmm/template"
	"github.com/csbx/csbx/pkg/protocol"
)

const entropySize = 64

// startGuest restores a template if it can, and boots otherwise.
func (m *monitor) startGuest(config vmm.Config) error {
	driver := drivers.For(m.config.VMM, m.config.FirecrackerDir)
	program, err := driver.Program()
	if err != nil {
		return err
	}
	if m.config.CheckpointDir != "" {
		return m.restoreCheckpoint(driver, program, config)
	}
	if m.config.TemplateDir != "" {
		err = m.restore(driver, program, config)
		// No other way of starting cures these two.
		if err == nil || errors.Is(err, protocol.ErrNoBoot) || errors.Is(err, protocol.ErrVersion) {
			return err
		}
		logrus.Warnf("booting %s from scratch, because its warm start failed: %v", m.config.Container, err)
	}
	ctx, cancel := context.WithTimeout(context.Background(), m.config.BootTimeout)
	defer cancel()
	vm, err := m.boot(ctx, driver, config)
	if err != nil {
		return err
	}
	return m.connect(ctx, vm)
}

func (m *monitor) boot(ctx context.Context, driver vmm.Driver, config vmm.Config) (vmm.VM, error) {
	if err := formatScratchDisk(config); err != nil {
		return nil, err
	}
	vm, err := driver.Boot(ctx, config)
	if err == nil {
		if err = vm.Process().AwaitReady(ctx); err == nil {
			logrus.Debug("phase: guest booted")
			return vm, nil
		}
		vm.Process().Kill()
	}
	remedy := driver.Traits().BootRemedy
	if ctx.Err() != nil {
		return nil, fmt.Errorf("%w within %v; %s (%w)", protocol.ErrNoBoot, m.config.BootTimeout, remedy, err)
	}
	return nil, fmt.Errorf("%w; %s (%w)", protocol.ErrNoBoot, remedy, err)
}

func (m *monitor) restore(driver vmm.Driver, program string, config vmm.Config) error {
	saved, err := template.Find(m.config.TemplateDir, program, config.Machine)
	if err != nil {
		return err
	}
	// One timeout for the boot and one for the snapshot, ours or another maker's.
	ctx, cancel := context.WithTimeout(context.Background(), 2*m.config.BootTimeout)
	defer cancel()
	held, err := saved.Ensure(ctx, func(dir string) error { return m.makeTemplate(driver, config, dir) })
	if err != nil {
		return err
	}
	defer held.Close()
	if err := copyScratchDisk(config, held.Path()); err != nil {
		return err
	}
	ctx, cancel = context.WithTimeout(context.Background(), m.config.BootTimeout)
	defer cancel()
	vm, err := driver.Restore(ctx, config, held.Path())
	if err == nil {
		logrus.Debug("phase: guest restored")
		err = m.connect(ctx, vm)
	}
	if err != nil {
		return errors.Join(err, saved.Discard(held))
	}
	return nil
}

func (m *monitor) restoreCheckpoint(driver vmm.Driver, program string, config vmm.Config) error {
	if err := errors.Join(copyScratchDisk(config, m.config.CheckpointDir), m.preloadStdio()); err != nil {
		return err
	}
	ctx, cancel := context.WithTimeout(context.Background(), m.config.BootTimeout)
	defer cancel()
	vm, err := driver.Restore(ctx, config, m.config.CheckpointDir)
	if err != nil {
		return fmt.Errorf("%s cannot load the checkpoint: %w", program, err)
	}
	logrus.Debug("phase: guest restored")
	return m.connect(ctx, vm)
}

func (m *monitor) makeTemplate(driver vmm.Driver, config vmm.Config, dir string) error {
	ctx, cancel := context.WithTimeout(context.Background(), m.config.BootTimeout)
	defer cancel()
	vm, err := m.boot(ctx, driver, config)
	if err != nil {
		return err
	}
	defer vm.Process().Kill()
	ctx, cancel = context.WithTimeout(context.Background(), m.config.BootTimeout)
	defer cancel()
	if err := vm.Snapshot(ctx, dir); err != nil {
		return err
	}
	if err := vmm.DigHoles(filepath.Join(dir, vmm.MemoryFile)); err != nil || config.Disk == nil {
		return err
	}
	return vmm.SaveSparse(filepath.Join(dir, vmm.DiskFile), m.disk)
}

// connect makes a waiting guest this sandbox's own, or ends its VM.
func (m *monitor) connect(ctx context.Context, vm vmm.VM) error {
	err := m.handshake(ctx, vm)
	if err == nil {
		err = m.shareFiles(ctx, vm)
	}
	if err != nil {
		return vm.Process().Abandon(err)
	}
	m.vm = vm
	logrus.Debug("phase: guest connected")
	return nil
}

func (m *monitor) handshake(ctx context.Context, vm vmm.Connector) error {
	port, err := vm.Connect(ctx, protocol.PortControl)
	if err != nil {
		return err
	}
	session, err := protocol.HostSession(protocol.Lend(port))
	if err != nil {
		return err
	}
	m.link.Store(&link{port, session})
	request := protocol.HelloRequest{Version: protocol.Version, Time: time.Now(), Entropy: make([]byte, entropySize)}
	_, _ = rand.Read(request.Entropy) // It cannot fail.
	guest, err := callNow(ctx, m, protocol.Hello, request)
	if err != nil {
		return err
	}
	if guest.Version != protocol.Version {
		return fmt.Errorf("%w: the initramfs %s speaks protocol %d and this runtime speaks %d; install both from one build",
			protocol.ErrVersion, m.config.Machine.Initramfs, guest.Version, protocol.Version)
	}
	m.revision = max(guest.Revision, protocol.FirstRevision)
	return nil
}

func (m *monitor) shareFiles(ctx context.Context, vm vmm.Connector) error {
	port, err := vm.Connect(ctx, protocol.PortFiles)
	if err != nil {
		return err
	}
	defer port.Close()
	return m.files.Attach(port)
}

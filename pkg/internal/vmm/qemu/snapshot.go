package qemu

import (
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"os"
	"path/filepath"
	"time"

	"golang.org/x/sys/unix"

	"github.com/csbx/csbx/pkg/internal/vmm"
)

// A snapshot is a migration to a file that leaves the memory out. The memory
// is a file of csbx's own, which it copies. QEMU cannot map one read-only.

func newMemory(sizeMiB int64) (*os.File, error) {
	fd, err := unix.MemfdCreate("guest-memory", unix.MFD_CLOEXEC)
	if err != nil {
		return nil, os.NewSyscallError("memfd_create", err)
	}
	memory := os.NewFile(uintptr(fd), "guest-memory")
	return memory, memory.Truncate(sizeMiB << 20)
}

// Snapshot implements [vmm.VM].
func (v *vm) Snapshot(ctx context.Context, dir string) error {
	// QEMU would not say why a write to the folder failed.
	state, err := newMemory(0)
	if err != nil {
		return err
	}
	defer state.Close()
	if err := v.migrate(ctx, "migrate", state); err != nil {
		return err
	}
	if err := vmm.SaveSparse(filepath.Join(dir, vmm.StateFile), state); err != nil {
		return err
	}
	return vmm.SaveSparse(filepath.Join(dir, vmm.MemoryFile), v.memory)
}

// Restore implements [vmm.Driver].
func (d *Driver) Restore(ctx context.Context, config vmm.Config, dir string) (vmm.VM, error) {
	state, err := os.Open(filepath.Join(dir, vmm.StateFile))
	if err != nil {
		return nil, err
	}
	defer state.Close()
	memory, err := os.Open(filepath.Join(dir, vmm.MemoryFile))
	if err != nil {
		return nil, err
	}
	defer memory.Close()
	v, err := d.start(config, true)
	if err != nil {
		return nil, err
	}
	// QEMU sets itself up meanwhile, and leaves the memory alone.
	if err = vmm.CopySparse(v.memory, memory); err == nil {
		err = v.migrate(ctx, "migrate-incoming", state)
	}
	if err != nil {
		return nil, v.process.Abandon(err)
	}
	return v, nil
}

// qmpMessage is an answer or an event of QEMU's machine protocol.
type qmpMessage struct {
	Return json.RawMessage
	Error  *struct{ Desc string }
	Event  string
	Data   struct{ Status string }
}

// migrate moves the devices' state to or from a file.
func (v *vm) migrate(ctx context.Context, verb string, state *os.File) error {
	defer context.AfterFunc(ctx, func() { _ = v.qmp.SetDeadline(time.Now()) })()
	answers := json.NewDecoder(v.qmp)
	await := func(want func(qmpMessage) bool) error {
		for {
			var message qmpMessage
			switch err := answers.Decode(&message); {
			case err != nil:
				return err
			case message.Error != nil:
				return errors.New(message.Error.Desc)
			case message.Event == "MIGRATION" && message.Data.Status == "failed":
				return errors.New("the migration failed")
			case want(message):
				return nil
			}
		}
	}
	answered := func(m qmpMessage) bool { return m.Return != nil }
	completed := func(m qmpMessage) bool { return m.Event == "MIGRATION" && m.Data.Status == "completed" }
	for _, step := range []struct {
		command string
		rights  []byte
		until   func(qmpMessage) bool
	}{
		{`{"execute":"qmp_capabilities"}`, nil, answered},
		{`{"execute":"migrate-set-capabilities","arguments":{"capabilities":[` +
			`{"capability":"x-ignore-shared","state":true},{"capability":"events","state":true}]}}`, nil, answered},
		{`{"execute":"getfd","arguments":{"fdname":"state"}}`, unix.UnixRights(int(state.Fd())), answered},
		{`{"execute":"` + verb + `","arguments":{"uri":"fd:state"}}`, nil, completed},
	} {
		err := v.send(step.command, step.rights)
		if err == nil {
			err = await(step.until)
		}
		if err != nil {
			return fmt.Errorf("QEMU's %s: %w", verb, err)
		}
	}
	return nil
}

func (v *vm) send(command string, rights []byte) (err error) {
	raw, err := v.qmp.SyscallConn()
	if err != nil {
		return err
	}
	controlErr := raw.Control(func(fd uintptr) { err = unix.Sendmsg(int(fd), []byte(command), rights, nil, unix.MSG_NOSIGNAL) })
	return errors.Join(controlErr, err)
}

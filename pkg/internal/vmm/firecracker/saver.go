package firecracker

import (
	"context"
	"errors"
	"net"
	"net/http"
	"os"
	"regexp"

	"github.com/csbx/csbx/pkg/internal/helper"
	"github.com/csbx/csbx/pkg/internal/vmm"
	"github.com/csbx/csbx/pkg/protocol"
)

// The order of the files from PrepareSave.
const (
	stateIndex = iota
	memoryIndex
	apiIndex
	controlPortIndex
	filesPortIndex
	saverFileCount
)

// PrepareSave implements [vmm.Driver]. The sockets are connected ahead, since the
// saver cannot reach into the jail.
func (Driver) PrepareSave(ctx context.Context, pid int, spool string) (p vmm.Preparation, err error) {
	defer func() {
		if err != nil {
			p.Close()
		}
	}()
	api := newAPI(jailOf(pid).dial)
	defer api.close()
	version, err := api.version(ctx)
	if err != nil {
		return p, err
	}
	p.Version = vmm.FindVersion(version)
	if err := openSpools(&p, pid, spool); err != nil {
		return p, err
	}
	for _, name := range []string{apiName, vsockName, vsockName} {
		conn, err := jailOf(pid).dial(ctx, name)
		if err != nil {
			return p, err
		}
		file, err := conn.File()
		if conn.Close(); err != nil {
			return p, err
		}
		p.Files = append(p.Files, file)
	}
	return p, nil
}

type saver struct {
	vm    *vm
	files vmm.SaverFiles
	api   *api
}

// Saver implements [vmm.VM].
func (v *vm) Saver(files vmm.SaverFiles) (vmm.Saver, error) {
	if len(files) != saverFileCount {
		files.Close()
		return nil, errors.New("the files for a snapshot are not Firecracker's")
	}
	// Each socket can be taken over once.
	api := newAPI(func(context.Context, string) (*net.UnixConn, error) { return helper.UnixConn(files[apiIndex]) })
	return &saver{v, files, api}, nil
}

// Save writes to the memory file the pages that were written since the last snapshot.
// KVM logs the guest's writes, and Firecracker those of its devices, wherever the
// pages are now.
//
// A pause with no snapshot would stop vsock for good. One that fails for its
// files has got far enough.
func (s *saver) Save(ctx context.Context) (vmm.Snapshot, error) {
	if s.vm.lostDirtyLog {
		return vmm.Snapshot{}, errors.New("since an earlier checkpoint failed, Firecracker cannot tell which memory has changed; restart the container")
	}
	err := s.api.saveSnapshot(ctx, "Diff", savedState, savedMemory)
	s.vm.lostDirtyLog = err != nil && !keepsDirtyLog(err)
	return vmm.Snapshot{State: s.files[stateIndex], Memory: s.files[memoryIndex]}, err
}

// keepsDirtyLog knows the failures after which Firecracker has its whole log. It clears
// the log before it syncs the memory file, so any other may have lost pages.
func keepsDirtyLog(failure error) bool {
	return regexp.MustCompile(`^PATCH /vm|Cannot (write memory file|(save|serialize) the microVM state|` +
		`perform (\w+ on the snapshot|(open|set_length) on the memory) backing file)`).MatchString(failure.Error())
}

func (s *saver) Resume(ctx context.Context) error {
	return s.api.send(ctx, http.MethodPatch, "/vm", `{"state":"Resumed"}`)
}

func (s *saver) Connect(ctx context.Context, port protocol.Port) (*os.File, error) {
	index := map[protocol.Port]int{protocol.PortControl: controlPortIndex, protocol.PortFiles: filesPortIndex}[port]
	conn, err := helper.UnixConn(s.files[index])
	if err != nil {
		return nil, err
	}
	return joinPort(ctx, conn, port)
}

func (s *saver) Close() {
	s.api.close()
	s.files.Close()
}

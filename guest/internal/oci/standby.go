package oci

import (
	"errors"
	"fmt"
	"os"
	"path/filepath"
	"slices"
	"strconv"
	"sync/atomic"
	"syscall"

	"github.com/opencontainers/cgroups"
	"github.com/opencontainers/runc/libcontainer"
	"github.com/opencontainers/runc/libcontainer/configs"
	"golang.org/x/sys/unix"

	"github.com/csbx/csbx/guest/internal/ceiling"
)

// standbyCgroup is a name that no container can have as its id. A container
// does not see it, since it has a cgroup namespace.
var standbyCgroup = filepath.Join(ceiling.Cgroup, "@standby")

// standbyNamespaces are those of the usual container. The last two must be made
// late, when the mounts are there and the process is in its cgroup.
var standbyNamespaces = []configs.NamespaceType{
	configs.NEWPID, configs.NEWNET, configs.NEWIPC, configs.NEWUTS, configs.NEWNS, configs.NEWCGROUP,
}

// standby is a first process that was started before there was a container for
// it. A third of a creation is the same for all containers: making namespaces and
// a cgroup, and starting this program in them. The standby has done that, and
// takes over from the process that libcontainer starts. See handover.go.
type standby struct {
	process *os.Process
	socket  *os.File
}

// spare holds the standby until it is taken or dismissed.
var spare atomic.Pointer[standby]

func startStandby() error {
	if err := os.Mkdir(standbyCgroup, 0o755); err != nil {
		return err
	}
	pair, err := unix.Socketpair(unix.AF_UNIX, unix.SOCK_SEQPACKET|unix.SOCK_CLOEXEC, 0)
	if err != nil {
		return os.NewSyscallError("socketpair", err)
	}
	s, theirs := &standby{socket: os.NewFile(uintptr(pair[0]), "standby")}, os.NewFile(uintptr(pair[1]), "agent")
	// The copies of the socket keep the numbers free that the handover needs.
	files := append([]*os.File{os.Stdin, os.Stdout, os.Stderr}, slices.Repeat([]*os.File{theirs}, handedFiles-handoverFD)...)
	s.process, err = os.StartProcess("/proc/self/exe", []string{os.Args[0], "init"}, &os.ProcAttr{
		Env: []string{"GOMAXPROCS=1", standbyVariable + "=1"}, Files: files,
		Sys: &syscall.SysProcAttr{Setsid: true, Cloneflags: unix.CLONE_NEWPID | unix.CLONE_NEWNET | unix.CLONE_NEWIPC | unix.CLONE_NEWUTS},
	})
	theirs.Close()
	if err != nil {
		return err
	}
	// It has no other way to learn its pid outside of its namespace.
	_, writeErr := s.socket.WriteString(strconv.Itoa(s.process.Pid))
	_, readErr := s.socket.Read(make([]byte, 1))
	if err := errors.Join(writeErr, readErr); err != nil {
		return fmt.Errorf("wait for the standby: %w", err)
	}
	spare.Store(s)
	return nil
}

// takeStandby returns the standby if there is one and it suits the container,
// whose config it then changes to fit.
func takeStandby(config *configs.Config) *standby {
	lacks := func(kind configs.NamespaceType) bool { return !config.Namespaces.IsPrivate(kind) }
	if len(config.Namespaces) != len(standbyNamespaces) || slices.ContainsFunc(standbyNamespaces, lacks) {
		return nil
	}
	s := spare.Swap(nil)
	if s != nil {
		config.Cgroups.Path = guestCgroupPath(standbyCgroup)
		config.Networks = nil // That is the loopback, which is up.
	}
	return s
}

// enlist does for the standby what libcontainer and nsexec do for a process that
// they start, and makes launch hand over to it.
func (s *standby) enlist(launch *libcontainer.Process, oomScoreAdj int) error {
	launch.ExtraFiles = []*os.File{s.socket}
	if err := cgroups.WriteCgroupProc(standbyCgroup, s.process.Pid); err != nil {
		return err
	}
	return os.WriteFile(fmt.Sprintf("/proc/%d/oom_score_adj", s.process.Pid), []byte(strconv.Itoa(oomScoreAdj)), 0)
}

// release ends the standby, unless it has been handed over to.
func (s *standby) release() {
	if s != nil {
		s.socket.Close()
		_ = s.process.Release() // It cannot fail on Linux.
	}
}

// DismissStandby frees what was made ahead for a container that has not come.
func DismissStandby() { spare.Swap(nil).release() }

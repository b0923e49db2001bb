// Package hostsocket is the helper that leads a guest's connections to one Unix
// socket of the host. Its root holds that socket, so it can reach no other.
package hostsocket

import (
	"encoding/json"
	"errors"
	"fmt"
	"io"
	"os"
	"os/exec"
	"syscall"

	"github.com/sirupsen/logrus"
	"golang.org/x/sys/unix"
)

// ProgramName is the name under which the runtime must call [Main].
const ProgramName = "csbx-socket"

// The descriptors that the process inherits, in the order of [Files].
const (
	mountFD = 3 + iota
	streamFD
	statusFD
)

// Files are what the helper needs beside its log, which is its stderr.
type Files struct {
	// Mount is from [Open].
	Mount *os.File
	// Stream leads to the guest.
	Stream *os.File
	// Status is a pipe, for [AwaitConfined].
	Status *os.File
}

// Config is what the helper is told.
type Config struct {
	// Path is the socket's, for the log.
	Path string `json:"path"`
	// User is the sandbox's uid.
	User    int  `json:"user"`
	LogJSON bool `json:"logJSON,omitempty"`
}

// Open returns a detached mount of the socket at path. It follows no link, so a
// path that was checked against the operator's list cannot have come to lead elsewhere.
func Open(path string) (*os.File, error) {
	fd, err := unix.Openat2(unix.AT_FDCWD, path, &unix.OpenHow{Flags: unix.O_PATH | unix.O_CLOEXEC, Resolve: unix.RESOLVE_NO_SYMLINKS})
	if err != nil {
		return nil, err
	}
	defer unix.Close(fd)
	var stat unix.Stat_t
	switch err := unix.Fstat(fd, &stat); {
	case err != nil:
		return nil, err
	case stat.Mode&unix.S_IFMT != unix.S_IFSOCK:
		return nil, errors.New("it is no longer a socket")
	case stat.Nlink > 1:
		return nil, errors.New("it has a second name, and so may be a socket that is not listed; remove the hard link")
	}
	mount, err := unix.OpenTree(fd, "", unix.OPEN_TREE_CLONE|unix.OPEN_TREE_CLOEXEC|unix.AT_EMPTY_PATH)
	if err != nil {
		return nil, os.NewSyscallError("open_tree", err)
	}
	return os.NewFile(uintptr(mount), path), nil
}

// Command returns a helper that confines itself before it reads a byte, and ends
// when its stream does.
func Command(config Config, files Files) (*exec.Cmd, error) {
	encoded, err := json.Marshal(config)
	return &exec.Cmd{
		Path: "/proc/self/exe", Args: []string{ProgramName, string(encoded)},
		Env: []string{"GOMAXPROCS=1"}, Dir: "/",
		ExtraFiles: []*os.File{files.Mount, files.Stream, files.Status},
		SysProcAttr: &syscall.SysProcAttr{
			// A network of its own keeps it from the host's abstract sockets.
			Cloneflags: unix.CLONE_NEWNS | unix.CLONE_NEWPID | unix.CLONE_NEWNET | unix.CLONE_NEWIPC | unix.CLONE_NEWUTS,
			Setsid:     true,
		},
	}, err
}

const confined = "confined"

// AwaitConfined reads the other end of Files.Status.
func AwaitConfined(status io.Reader) error {
	switch said, err := io.ReadAll(status); {
	case err != nil || string(said) == confined:
		return err
	case len(said) == 0:
		return errors.New("its helper died; see the host's kernel log for an OOM kill")
	default:
		return fmt.Errorf("confine its helper: %s", said)
	}
}

// Main is the process that [Command] starts. It returns its exit status.
func Main() int {
	var config Config
	if len(os.Args) != 2 || json.Unmarshal([]byte(os.Args[1]), &config) != nil || os.Getpid() != 1 {
		fmt.Fprintln(os.Stderr, ProgramName+" is started only by csbx-runtime")
		return 1
	}
	if config.LogJSON {
		logrus.SetFormatter(&logrus.JSONFormatter{})
	}
	status := os.NewFile(statusFD, "status")
	stream, err := adopt(streamFD)
	if err == nil {
		err = confine(config.User)
	}
	if err != nil {
		fmt.Fprint(status, err)
		return 1
	}
	fmt.Fprint(status, confined)
	status.Close()
	if err := serve(stream, socketPath, logrus.WithField("socket", config.Path)); err != nil {
		logrus.Warnf("stop forwarding %s: %v", config.Path, err)
		return 1
	}
	return 0
}

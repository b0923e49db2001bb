package main

import (
	"bufio"
	"fmt"
	"io"
	"io/fs"
	"net"
	"os"
	"path/filepath"
	"strings"
	"time"

	"github.com/moby/sys/mountinfo"
	"golang.org/x/sys/unix"

	"github.com/csbx/csbx/pkg/protocol"
)

// keeper sends the host what a container has made or changed in a folder.
type keeper struct {
	stream net.Conn
	// upper and merged are the folder in those two parts of its overlay.
	upper, merged string
	// covered are the mount points in it, which were not the workload's doing.
	covered map[string]bool
	// taken is closed when the host has closed the stream.
	taken chan struct{}
}

// serveKeep returns when the host has closed the stream.
func (s *sandbox) serveKeep(stream net.Conn) {
	defer stream.Close()
	k := &keeper{stream: stream, covered: map[string]bool{}, taken: make(chan struct{})}
	defer close(k.taken)
	// Without a host there is nobody to tell, and the next line ends at once.
	_ = protocol.Write(stream, answerOf(s.enlist(k)))
	discard(stream)
	_ = stream.SetWriteDeadline(time.Now())
}

func answerOf(err error) *protocol.Error {
	if err == nil {
		return &protocol.Error{}
	}
	return new(protocol.ErrorOf(err))
}

func (s *sandbox) enlist(k *keeper) error {
	request, err := protocol.Read[protocol.KeepRequest](k.stream)
	if err != nil {
		return err
	}
	c, err := s.find(request.Container)
	if err != nil {
		return err
	}
	if err := k.locate(c.init.PID, request.Folder); err != nil {
		return err
	}
	c.mu.Lock()
	defer c.mu.Unlock()
	if c.stopping {
		return protocol.ErrNotRunning
	}
	c.keeper = k
	return nil
}

// locate finds the overlay that a process sees at folder.
func (k *keeper) locate(pid int, folder string) error {
	table, err := os.Open(fmt.Sprintf("/proc/%d/mountinfo", pid))
	if err != nil {
		return err
	}
	defer table.Close()
	mounts, err := mountinfo.GetMountsFromReader(table, nil)
	if err != nil {
		return err
	}
	top := &mountinfo.Info{}
	for _, m := range mounts {
		if _, holds := below(m.Mountpoint, folder); holds && len(m.Mountpoint) >= len(top.Mountpoint) {
			top = m
		} else if name, inside := below(folder, m.Mountpoint); inside {
			k.covered[name] = true
		}
	}
	for option := range strings.SplitSeq(top.VFSOptions, ",") {
		if upper, ok := strings.CutPrefix(option, "upperdir="); ok {
			name, _ := below(top.Mountpoint, folder)
			k.upper, k.merged = filepath.Join(upper, top.Root, name), filepath.Join(overlay(filepath.Dir(upper)).merged(), top.Root, name)
			return nil
		}
	}
	return fmt.Errorf("%s is a volume, whose changes are on the host already", folder)
}

func below(dir, path string) (string, bool) {
	name, err := filepath.Rel(dir, path)
	return name, err == nil && filepath.IsLocal(name)
}

// sendChanges returns when the host has taken them, if it asked for any. The
// container is stopping, and has no process left that could change a file.
func (c *container) sendChanges() {
	k := c.keeper
	if k == nil {
		return
	}
	out := bufio.NewWriterSize(k.stream, chunkSize)
	err := k.sendFolder(out, k.upper, ".")
	if protocol.Write(out, protocol.Change{End: answerOf(err)}) == nil {
		_ = out.Flush() // The host sees that the end is missing.
	}
	k.stream.Close()
	<-k.taken
}

// sendFolder sends what the folder holds in one part of the overlay.
func (k *keeper) sendFolder(out io.Writer, part, folder string) error {
	if info, err := os.Lstat(filepath.Join(part, folder)); os.IsNotExist(err) || err == nil && !info.IsDir() {
		return nil
	}
	// What a renamed folder held has stayed in the lower part.
	if _, err := unix.Lgetxattr(filepath.Join(part, folder), "trusted.overlay.redirect", nil); err == nil {
		part = k.merged
	}
	entries, err := os.ReadDir(filepath.Join(part, folder))
	if err != nil {
		return err
	}
	for _, entry := range entries {
		name := filepath.Join(folder, entry.Name())
		// A character device stands for a file that was removed.
		if k.covered[name] || entry.Type()&fs.ModeCharDevice != 0 {
			continue
		}
		if err = k.sendFile(out, name); err == nil && entry.IsDir() {
			err = k.sendFolder(out, part, name)
		}
		if err != nil {
			return err
		}
	}
	return nil
}

func (k *keeper) sendFile(out io.Writer, name string) error {
	path := filepath.Join(k.merged, name)
	info, err := os.Lstat(path)
	if err != nil {
		return err
	}
	change := protocol.Change{Path: []byte(name), Mode: info.Mode(), ModTime: info.ModTime()}
	if info.Mode().Type() == fs.ModeSymlink {
		target, err := os.Readlink(path)
		if err != nil {
			return err
		}
		change.Target = []byte(target)
	}
	if !info.Mode().IsRegular() {
		return protocol.Write(out, change)
	}
	file, err := os.Open(path)
	if err != nil {
		return err
	}
	defer file.Close()
	change.Size = info.Size()
	if err := protocol.Write(out, change); err != nil {
		return err
	}
	if _, err = io.CopyN(out, file, change.Size); err != nil {
		// Or the host would take the next message for the rest of the file.
		k.stream.Close()
	}
	return err
}

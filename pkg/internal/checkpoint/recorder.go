package checkpoint

import (
	"cmp"
	"encoding/binary"
	"errors"
	"fmt"
	"os"
	"slices"

	"golang.org/x/sys/unix"

	"github.com/csbx/csbx/pkg/internal/helper"
	"github.com/csbx/csbx/pkg/protocol/fileshare/fuse"
)

// Firecracker writes a snapshot's pages to a file of the VM's size, and syncs that. To pack
// them from there would write each twice. So its file is a FUSE mount, whose server, the
// recorder, packs them as they come. It is a process of its own, since a VMM that waits for
// a suspended server cannot be killed, and one whose server dies may forget what it wrote.
var recorderProgram = helper.Register(helper.Recorder, serveRecorder)

// maxWrite is the most that the recorder takes at once.
const maxWrite = 1 << 20

// startRecorder also returns its file, as a detached mount. user is the sandbox's.
func startRecorder(pages, ledger *os.File, user int) (_ *helper.Process, mount *os.File, err error) {
	fd, err := unix.Open("/dev/fuse", unix.O_RDWR|unix.O_CLOEXEC, 0)
	if err != nil {
		return nil, nil, fmt.Errorf("a checkpoint on Firecracker needs /dev/fuse: %w; run `modprobe fuse`", err)
	}
	device := os.NewFile(uintptr(fd), "/dev/fuse")
	defer device.Close()
	if fd, err = fuse.Mount(fd, unix.S_IFREG, 0); err != nil {
		return nil, nil, fmt.Errorf("make a FUSE mount: %w", err)
	}
	mount = os.NewFile(uintptr(fd), "the recorder's file")
	process, err := recorderProgram.Start(helper.Options{}, user, helper.Files{helper.Stream: {device}, helper.Target: {pages}, helper.Journal: {ledger}})
	if err != nil {
		return nil, nil, errors.Join(err, mount.Close())
	}
	return process, mount, nil
}

// recorder fills a layer of a [Spool]. A write is in the layer before it is answered.
type recorder struct {
	pages, ledger *os.File
	packer        *packer
	written       pageSet
	opens         int
	// failure is the first, and answers every later change.
	failure error
}

func serveRecorder(self *helper.Self, user int) error {
	link, err := self.Link.File()
	if err := cmp.Or(err, self.Confine(helper.Identity{Sandbox: user})); err != nil {
		return err
	}
	defer link.Close()
	device, pages := int(self.Files.One(helper.Stream).Fd()), self.Files.One(helper.Target)
	r := recorder{pages: pages, ledger: self.Files.One(helper.Journal), packer: newPacker(pages, headerSize, 0), written: pageSet{}}
	awaited := []unix.PollFd{{Fd: int32(link.Fd()), Events: unix.POLLIN}, {Fd: int32(device), Events: unix.POLLIN}}
	for message := make([]byte, maxWrite+blockSize); ; {
		// It outlives its parent only to see a snapshot through.
		if r.opens == 0 {
			if _, err := unix.Poll(awaited, -1); errors.Is(err, unix.EINTR) {
				continue
			} else if err != nil || awaited[0].Revents != 0 {
				return err
			}
		}
		n, err := unix.Read(device, message)
		switch {
		case errors.Is(err, unix.EINTR):
			continue
		case errors.Is(err, unix.ENODEV):
			return nil // The mount is gone.
		case err != nil:
			return os.NewSyscallError("read /dev/fuse", err)
		}
		request, _ := fuse.Parse(message[:n]) // It is the host's own kernel's.
		body, errno := r.answer(request)
		header := fuse.OutHeader{Len: uint32(binary.Size(fuse.OutHeader{}) + len(body)), Error: -int32(errno), Unique: request.Unique}
		_, _ = unix.Write(device, append(fuse.Append(nil, header), body...)) // The caller may be gone.
	}
}

func (r *recorder) answer(request fuse.Request) ([]byte, unix.Errno) {
	switch request.Opcode {
	case fuse.OpInit:
		return fuse.Append(nil, fuse.InitOut{
			Major: fuse.Major, Minor: fuse.Minor, Flags: fuse.InitBigWrites | fuse.InitMaxPages, MaxWrite: maxWrite, MaxPages: maxWrite / blockSize,
		}), 0
	case fuse.OpOpen:
		r.opens++
		return fuse.Append(nil, fuse.OpenOut{Flags: fuse.OpenDirect}), 0
	case fuse.OpRelease:
		r.opens--
		return nil, 0
	case fuse.OpSetattr:
		if in, _, _ := fuse.Cut[fuse.SetattrIn](request.Body); in.Valid&fuse.SetSize != 0 && int64(in.Size) != r.packer.Size {
			if errno := r.change(func() error { return r.setSize(int64(in.Size)) }); errno != 0 {
				return nil, errno
			}
		}
		fallthrough
	case fuse.OpGetattr:
		return fuse.Append(nil, fuse.AttrOut{Attr: fuse.Attr{Ino: fuse.RootID, Size: uint64(r.packer.Size), Mode: unix.S_IFREG | 0o200, Nlink: 1}}), 0
	case fuse.OpWrite:
		in, data, _ := fuse.Cut[fuse.IOIn](request.Body)
		if errno := r.change(func() error { return r.write(in.Offset, data) }); errno != 0 {
			return nil, errno
		}
		return fuse.Append(nil, fuse.Count{N: in.Size}), 0
	}
	// For fsync the kernel takes this as success. Only the whole checkpoint must outlast a crash.
	return nil, unix.ENOSYS
}

// change empties the layer if a step fails. The snapshot then fails too, so the VMM's next one
// has these pages again.
func (r *recorder) change(step func() error) unix.Errno {
	if r.failure == nil {
		if r.failure = step(); r.failure == nil {
			return 0
		}
		if r.ledger.Truncate(0) == nil {
			_ = r.pages.Truncate(0) // Otherwise the room comes free when the spool is tidied.
		}
	}
	errno, _ := errors.AsType[unix.Errno](r.failure)
	return cmp.Or(errno, unix.EIO)
}

func (r *recorder) setSize(size int64) error {
	if r.packer.Size != 0 {
		return unix.EINVAL
	}
	r.packer.Size = size
	return r.enter(0, 0)
}

// write takes whole pages, and each only once.
func (r *recorder) write(start int64, data []byte) error {
	if start%blockSize != 0 || len(data)%blockSize != 0 || int64(len(data)) > r.packer.Size-start {
		return unix.EINVAL
	}
	at := start
	for block := range slices.Chunk(data, blockSize) {
		if r.written.has(at) {
			return unix.EINVAL
		}
		r.written.add(at)
		if err := r.packer.addBlock(at, block); err != nil {
			return err
		}
		at += blockSize
	}
	return r.enter(start, at)
}

func (r *recorder) enter(start, end int64) error {
	pages, err := r.packer.flush()
	if err == nil {
		err = binary.Write(r.ledger, binary.BigEndian, entry{Start: start, End: end, Size: pages.Size, Length: pages.Length, Sum: pages.Sum})
	}
	return err
}

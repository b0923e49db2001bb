// Package hostsync gives the guest's kernel what it takes from the host's: the time,
// entropy and limits.
package hostsync

import (
	"context"
	"fmt"
	"os"
	"unsafe"

	"golang.org/x/sys/unix"

	"github.com/csbx/csbx/guest/internal/clock"
	"github.com/csbx/csbx/pkg/protocol"
)

// Hello gives the guest the two things that clones of a snapshot must not
// share: the time, and the state of the random number generator.
func Hello(_ context.Context, request protocol.HelloRequest) (protocol.HelloResponse, error) {
	response := protocol.HelloResponse{Version: protocol.Version, Revision: protocol.CurrentRevision}
	if request.Version != protocol.Version {
		return response, nil // The host says what to do about it.
	}
	// This is behind by the time that the call took, which SyncClock makes up.
	if err := clock.Set(request.Time); err != nil {
		return response, err
	}
	if err := reseed(request.Entropy); err != nil {
		return response, fmt.Errorf("reseed the random number generator: %w", err)
	}
	var name unix.Utsname
	err := unix.Uname(&name)
	response.Kernel = unix.ByteSliceToString(name.Release[:])
	return response, err
}

func reseed(entropy []byte) error {
	// This is the kernel's struct rand_pool_info.
	var pool struct {
		bits, size int32
		data       [64]byte
	}
	pool.size = int32(copy(pool.data[:], entropy))
	pool.bits = 8 * pool.size
	if pool.bits < 256 {
		return fmt.Errorf("the host sent only %d bits", pool.bits)
	}
	random, err := os.OpenFile("/dev/random", os.O_WRONLY, 0)
	if err != nil {
		return err
	}
	defer random.Close()
	if _, _, errno := unix.Syscall(unix.SYS_IOCTL, random.Fd(), unix.RNDADDENTROPY, uintptr(unsafe.Pointer(&pool))); errno != 0 {
		return errno
	}
	// Without this the new entropy would be used only up to a minute later.
	return unix.IoctlSetInt(int(random.Fd()), unix.RNDRESEEDCRNG, 0)
}

package main

import (
	"context"
	"fmt"
	"os"
	"time"
	"unsafe"

	"golang.org/x/sys/unix"

	"github.com/csbx/csbx/pkg/protocol"
)

// hello gives the guest the two things that clones of a snapshot must not
// share: the time, and the state of the random number generator.
func hello(ctx context.Context, request protocol.HelloRequest) (protocol.HelloResponse, error) {
	response := protocol.HelloResponse{Version: protocol.Version, Features: protocol.AllFeatures()}
	if request.Version != protocol.Version {
		return response, nil // The host says what to do about it.
	}
	if _, err := setClock(ctx, request.Time); err != nil {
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

// setClock leaves a clock alone that is off by no more than the call may have
// taken, so that a workload sees no needless steps.
func setClock(_ context.Context, now time.Time) (protocol.Empty, error) {
	const tolerance = 250 * time.Millisecond
	if time.Since(now).Abs() < tolerance {
		return protocol.Empty{}, nil
	}
	spec := unix.NsecToTimespec(now.UnixNano())
	return protocol.Empty{}, os.NewSyscallError("clock_settime", unix.ClockSettime(unix.CLOCK_REALTIME, &spec))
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

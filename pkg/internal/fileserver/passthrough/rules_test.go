package passthrough

import (
	"math"
	"slices"
	"testing"

	"golang.org/x/sys/unix"
)

func TestInodeNumbers(t *testing.T) {
	numbers := inodeNumbers{}
	for _, c := range []struct{ dev, ino, want uint64 }{
		{7, 42, 42}, {8, 42, 1<<48 | 42}, {7, 1<<48 | 42, 2<<48 | 42}, {8, 43, 1<<48 | 43},
	} {
		if got := numbers.of(c.dev, c.ino); got != c.want {
			t.Errorf("device %d, inode %#x: got %#x, want %#x", c.dev, c.ino, got, c.want)
		}
	}
}

func TestAWriteExplainsOneEventOfEachWatch(t *testing.T) {
	written := &node{nlink: 1}
	own := ownChange{node: written, wrote: true}
	var left []uint32
	for _, viaDir := range []bool{true, false, true, false} {
		left = append(left, own.crossOff(written, unix.IN_MODIFY, viaDir))
	}
	left = append(left, own.crossOff(&node{}, unix.IN_MODIFY, true))
	if want := []uint32{0, 0, unix.IN_MODIFY, unix.IN_MODIFY, unix.IN_MODIFY}; !slices.Equal(left, want) {
		t.Errorf("got %v, want %v", left, want)
	}
}

func TestLimitsFitTheDescriptorLimit(t *testing.T) {
	for _, files := range []uint64{128, 1024, 20000, math.MaxUint64} {
		l, err := limitsFor(files, 8192)
		if err != nil || l.CachedDescriptors < 16 || uint64(l.Descriptors+l.CachedDescriptors+maxSyncJobs) >= files {
			t.Errorf("%d files: got %+v, %v", files, l, err)
		}
	}
	if _, err := limitsFor(64, 8192); err == nil {
		t.Error("accepted a limit of 64 files")
	}
}

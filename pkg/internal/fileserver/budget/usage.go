package budget

import (
	"math"

	"golang.org/x/sys/unix"
)

const (
	// BlockSize is the least that a file or a link costs, and that a file grows by.
	BlockSize = 4096
	// xattrOverhead is what an extended attribute takes beside its name and value.
	xattrOverhead = 64
	// most keeps a sum of three amounts from overflowing.
	most = math.MaxInt64 / 4
)

// File identifies an inode on the host.
type File struct {
	Dev, Ino uint64
	Birth    int64
}

// Usage is the room that a file takes, or a change of it.
type Usage struct {
	// A file costs the greater of these two. Its holes count, since an engine's commit
	// or export fills them in, and so do blocks past its end.
	Length, Blocks int64
	// Other is for further links, and for extended attributes.
	Other int64
}

// UsageOf describes a file, but for its extended attributes.
func UsageOf(st *unix.Statx_t) Usage {
	u := Usage{Length: max(Round(int64(st.Size)), BlockSize), Blocks: int64(st.Blocks) * 512}
	if st.Mode&unix.S_IFMT != unix.S_IFDIR && st.Nlink > 1 {
		u.Other = int64(st.Nlink-1) * BlockSize
	}
	return u
}

// XattrCost is for an extended attribute whose value has that size.
func XattrCost(name string, size int) int64 { return int64(len(name) + size + xattrOverhead) }

// Round rounds a length up to whole blocks.
func Round(length int64) int64 { return (min(length, most) + BlockSize - 1) &^ (BlockSize - 1) }

// Bytes is what it costs.
func (u Usage) Bytes() int64 { return max(u.Length, u.Blocks) + u.Other }

// Minus returns the growth since an earlier usage.
func (u Usage) Minus(before Usage) Usage {
	return Usage{u.Length - before.Length, u.Blocks - before.Blocks, u.Other - before.Other}
}

// plus stops at zero, so that shrinking gives back no more than growing has cost.
func (u Usage) plus(growth Usage) Usage {
	return Usage{sum(u.Length, growth.Length), sum(u.Blocks, growth.Blocks), sum(u.Other, growth.Other)}
}

func sum(a, b int64) int64 { return max(min(min(a, most)+min(b, most), most), 0) }

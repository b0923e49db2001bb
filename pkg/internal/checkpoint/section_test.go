package checkpoint

import (
	"bytes"
	"io"
	"math/rand/v2"
	"os"
	"slices"
	"strings"
	"testing"

	"golang.org/x/sys/unix"
)

// pagesOf returns a file with exact holes, wherever the test's directory lies.
func pagesOf(t *testing.T, size int64, pages map[int64]byte) *os.File {
	fd, err := unix.MemfdCreate("pages", unix.MFD_CLOEXEC)
	check(t, err)
	file := os.NewFile(uintptr(fd), "pages")
	t.Cleanup(func() { file.Close() })
	check(t, file.Truncate(size))
	for page, fill := range pages {
		_, err := file.WriteAt(bytes.Repeat([]byte{fill}, blockSize), page*blockSize)
		check(t, err)
	}
	return file
}

func TestWrittenPagesHideTheBasesEvenWithZeros(t *testing.T) {
	if setting, _ := os.ReadFile("/sys/kernel/mm/transparent_hugepage/shmem_enabled"); len(setting) > 0 && !strings.Contains(string(setting), "[never]") {
		t.Skip("this host's files in memory may have huge pages, and so no exact holes")
	}
	const pages = 600
	random := rand.New(rand.NewPCG(1, 2))
	for range 40 {
		want, layers := make([]byte, pages*blockSize), []map[int64]byte{{}, {}}
		for _, layer := range layers {
			for range random.IntN(12) {
				start, fill := random.Int64N(pages), byte(random.IntN(3))
				for page := start; page < min(pages, start+1+random.Int64N(400)); page++ {
					layer[page] = fill
					copy(want[page*blockSize:], bytes.Repeat([]byte{fill}, blockSize))
				}
			}
		}
		var packed bytes.Buffer
		section, err := pack(t.Context(), &packed, 0, pagesOf(t, int64(len(want)), layers[1]), pagesOf(t, int64(len(want)), layers[0]))
		to := pagesOf(t, 0, nil)
		check(t, err, section.unpack(bytes.NewReader(packed.Bytes()), to))
		got, err := io.ReadAll(to)
		used := 0
		for page := range slices.Chunk(want, blockSize) {
			used += int(min(page[0], 1))
		}
		if check(t, err); !bytes.Equal(got, want) || packed.Len() != used*(offsetSize+blockSize) {
			t.Fatalf("%d pages took %d bytes, and came back whole: %v", used, packed.Len(), bytes.Equal(got, want))
		}
	}
}

func TestAHugeMemoryCostsOnlyItsPages(t *testing.T) {
	const size = 1 << 40
	var packed bytes.Buffer
	_, err := pack(t.Context(), &packed, 0, pagesOf(t, size, map[int64]byte{size/blockSize - 1: 1}), pagesOf(t, size, map[int64]byte{7: 1}))
	if check(t, err); packed.Len() != 2*(offsetSize+blockSize) {
		t.Errorf("two pages take %d bytes", packed.Len())
	}
	_, err = pack(t.Context(), &packed, 0, pagesOf(t, size, nil), pagesOf(t, blockSize, nil))
	wantError(t, "another VM's base", err, "the one that it started from")
}

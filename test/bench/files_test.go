package bench

import (
	"fmt"
	"slices"
	"strconv"
	"testing"

	"github.com/csbx/csbx/test/internal/fixture"
)

func BenchmarkThroughput(b *testing.B) {
	const mib = 256
	heading(b, "Sequential reads and writes of 256 MiB")
	dir := b.TempDir()
	onHost(b, `head -c "$2"M /dev/urandom >"$1/big"`, dir, strconv.Itoa(mib))
	fixture.WriteFile(b, dir+"/fast.toml", "extends = \"c-build\"\n[disk]\nbytes_per_second = \"100GiB\"\niops = 1000000\n", 0o644)
	speed := func(s subject, script string) []float64 {
		return repeat(runs(3), func() float64 {
			bundle := fixture.New(b, fixture.GCC, "sh", "-ec", script)
			s.apply(bundle)
			bundle.Bind(dir, "/w")
			return mib / seconds(b, bundle.Run())
		})
	}
	read := func(path string) string { return timed("dd status=none bs=1M if=" + path) }
	write := fmt.Sprintf("dd status=none bs=1M count=%d if=/dev/zero of=", mib)
	// The scratch disk is the block device. Direct writes leave its cache empty.
	block := row("read from a block device in the guest", "MiB/s", speed(csbx("", "--profile", dir+"/fast.toml"), write+"/big oflag=direct; "+read("/big")))
	var shared []float64
	for _, s := range slices.Concat([]subject{csbx("csbx")}, others()) {
		shared = append(shared, row(s.name+", read from a bind mount", "MiB/s", speed(s, read("/w/big"))))
		row(s.name+", write to a bind mount", "MiB/s", speed(s, "rm -f /w/out; "+timed(write+"/w/out")))
	}
	atLeast("bind mount / block device", shared[0]/block, 0.4)
}

func BenchmarkWalk(b *testing.B) {
	const perFolder = 100
	heading(b, "Walking a bind mount, with a stat of each file")
	perFile := func(files int) float64 {
		dir := b.TempDir()
		for i := range files {
			fixture.WriteFile(b, fmt.Sprintf("%s/%d/%d", dir, i/perFolder, i), "", 0o644)
		}
		return row(fmt.Sprintf("%d files", files), "µs", repeat(runs(3), func() float64 {
			bundle := fixture.New(b, fixture.GCC, "sh", "-c", timed("find /w -size +1"))
			csbx("").apply(bundle)
			bundle.Bind(dir, "/w")
			return seconds(b, bundle.Run()) * 1e6 / float64(files)
		}))
	}
	few := perFile(10_000)
	atMost("time for a file, 100,000 / 10,000", perFile(100_000)/few, 1.3)
}

// BenchmarkUnpack has a VM, which the file server's BenchmarkJobs leaves out.
func BenchmarkUnpack(b *testing.B) {
	heading(b, "Unpacking the gcc image's /usr/include into a bind mount")
	bundle := fixture.New(b, fixture.GCC, "sleep", "1d")
	csbx("").apply(bundle)
	dir := bundle.Volume("/w")
	onHost(b, `tar -C "$1/usr" -cf "$2/tree.tar" include`, bundle.Rootfs, dir)
	bundle.Start()
	bundle.Output("cat /w/tree.tar >/dev/null")
	unpack := func() float64 {
		return seconds(b, bundle.Call("exec", bundle.ID, "sh", "-c", timed("tar xf /w/tree.tar -C $(mktemp -dp /w)")))
	}
	row("csbx", "s", repeat(runs(3), unpack))
	// The counts are of a whole machine, and only the lab host runs no other VM.
	if fixture.InLab() {
		exitRows(b, "csbx", unpack)
	}
}

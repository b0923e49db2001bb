package bench

import (
	"fmt"
	"os"
	"slices"
	"strconv"
	"testing"

	"github.com/opencontainers/runtime-spec/specs-go"

	"github.com/csbx/csbx/test/internal/fixture"
)

// buildLibyaml builds the library without optimisation, which gives the file
// system the largest share of the time that it can have.
const buildLibyaml = `cd /src/src && for file in *.c; do gcc -c -I../include -DYAML_VERSION_MAJOR=0 -DYAML_VERSION_MINOR=2 ` +
	`-DYAML_VERSION_PATCH=5 -DYAML_VERSION_STRING=\"0.2.5\" $file || exit; done && ar rcs libyaml.a *.o && gcc -shared -o libyaml.so -L. -lyaml`

func build(b *testing.B, s subject, onTmpfs bool) float64 {
	bundle := fixture.New(b, fixture.GCC, "sh", "-c", timed(buildLibyaml))
	s.apply(bundle)
	source := bundle.Volume("/src")
	onHost(b, `cp -a "$1"/src "$1"/include "$2"`, fixture.Cached("src", "libyaml"), source)
	if onTmpfs {
		// The copy comes from one archive, and is not timed.
		onHost(b, `tar -C "$1" -cf "$2/root.tar" --exclude=usr/share --exclude=lto1 --exclude='lto-dump*' --exclude='*-lto-dump*' --exclude='*san.*' bin lib lib64 usr etc`,
			bundle.Rootfs, source)
		bundle.Spec.Mounts = append(bundle.Spec.Mounts, specs.Mount{Type: "tmpfs", Source: "tmpfs", Destination: "/m", Options: []string{"size=1g", "dev"}})
		bundle.Spec.Process.Args = []string{"sh", "-ec", `cd /m; tar xf /src/root.tar; mkdir tmp dev src; mknod dev/null c 1 3
			cp -a /src/src /src/include src; exec /usr/sbin/chroot /m sh -c "$0"`, timed(buildLibyaml)}
		defer os.Remove(source + "/root.tar")
	}
	return seconds(b, bundle)
}

func BenchmarkBuild(b *testing.B) {
	heading(b, "Building libyaml in a fresh container: toolchain in the image, source in a bind mount")
	var floor, plain, confined []float64
	for range runs(7) {
		floor = append(floor, build(b, csbx(""), true))
		plain = append(plain, build(b, csbx(""), false))
		confined = append(confined, build(b, csbx("", "--profile", "c-build"), false))
	}
	tmpfs := row("the same guest, with both on tmpfs", "s", floor)
	shared, underProfile := row("csbx", "s", plain), row("csbx under c-build", "s", confined)
	for _, s := range others() {
		row(s.name, "s", repeat(runs(3), func() float64 { return build(b, s, false) }))
	}
	atMost("csbx / tmpfs", shared/tmpfs, 1.25)
	atMost("under c-build / tmpfs", underProfile/tmpfs, 1.15)
}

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
			return mib / seconds(b, bundle)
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
			return seconds(b, bundle) * 1e6 / float64(files)
		}))
	}
	few := perFile(10_000)
	atMost("time for a file, 100,000 / 10,000", perFile(100_000)/few, 1.3)
}

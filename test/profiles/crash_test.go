package profiles

import (
	"bytes"
	"debug/elf"
	"encoding/binary"
	"encoding/json"
	"os"
	"os/exec"
	"path/filepath"
	"slices"
	"strings"
	"testing"

	"github.com/csbx/csbx/test/internal/fixture"
	"github.com/csbx/csbx/test/profiles/programs"
)

// compile runs a script of builds on the host, where they are quick. It uses the
// image's own compiler, whose libraries the programs will meet.
func compile(t *testing.T, b *fixture.Bundle, dir, script string) {
	t.Helper()
	const inImage = `mkdir -p "$0/programs" && mount --bind "$1" "$0/programs" && exec chroot "$0" sh -ec "cd /programs; $2"`
	if output, err := exec.Command("unshare", "--mount", "sh", "-c", inImage, b.Rootfs, dir, script).CombinedOutput(); err != nil {
		t.Fatalf("%s: %v\n%s", script, err, output)
	}
}

// damage writes a copy of a program in which one section has been changed.
// The kernel runs it all the same.
func damage(t *testing.T, from, to, section string, change func(header *elf.Section64, content []byte)) {
	t.Helper()
	data := []byte(fixture.ReadFile(t, from))
	file, err := elf.NewFile(bytes.NewReader(data))
	fixture.Check(t, err)
	var header elf.Section64
	index := slices.Index(file.Sections, file.Section(section))
	place := data[int(binary.LittleEndian.Uint64(data[0x28:]))+index*binary.Size(header):]
	_, err = binary.Decode(place, binary.LittleEndian, &header)
	fixture.Check(t, err)
	change(&header, data[header.Off:][:header.Size])
	_, err = binary.Encode(place, binary.LittleEndian, header)
	fixture.Check(t, err)
	fixture.WriteFile(t, to, string(data), 0o755)
}

func TestProgramsUnderBuild(t *testing.T) {
	b := confine(t, fixture.New(t, fixture.GCC, "sleep", "86400"), "c-build")
	dir := programs.Mount(t, b)
	compile(t, b, dir, `gcc -w -g -o pie crash.c; gcc -w -g -O2 -static -o static crash.c; gcc -w -O2 -o bare crash.c
		strip -o stripped bare; gcc -o harmless harmless.c
		gcc -g -fsanitize=address -o asan sanitized.c; gcc -g -fsanitize=thread -o tsan sanitized.c`)
	in := func(name string) string { return filepath.Join(dir, name) }
	damage(t, in("pie"), in("damaged"), ".eh_frame", func(_ *elf.Section64, content []byte) { copy(content, strings.Repeat("\xfe", len(content))) })
	damage(t, in("pie"), in("huge"), ".debug_str", func(header *elf.Section64, _ []byte) { header.Size = 4 << 30 })
	fixture.Check(t, os.Truncate(in("huge"), 5<<30))
	fixture.WriteFile(t, in("busybox"), fixture.ReadFile(t, fixture.Cached("roots", string(fixture.Busybox), "bin/busybox")), 0o755)
	b.Start()
	check := func(name string, cases []programs.Case, flags ...string) {
		t.Run(name, func(t *testing.T) { programs.Check(t, b.In(t), cases, flags...) })
	}

	t.Run("everyday tools", func(t *testing.T) {
		got := b.In(t).Exec("bash /programs/everyday.sh")
		if r := reportOf(t, b); !strings.HasPrefix(got.Stdout, "ran ") || len(r.Events) > 0 {
			t.Errorf("%v\n%+v", got, r.Events)
		}
	})
	for _, user := range []string{"0", "1000"} {
		check("harmless calls as "+user, []programs.Case{
			{Command: "/.csbx/run ./harmless", Stderr: "^$"},
			{Command: "/.csbx/run ./busybox true", Stderr: "^$"},
			{Command: "/.csbx/run ./harmless another-user", Status: 159, Stderr: "denied system call setuid"},
		}, "--user", user+":"+user)
	}
	check("timeout", []programs.Case{{Command: "timeout 600 ./pie null", Status: 139}})
	t.Run("event", func(t *testing.T) {
		type frame struct {
			Function, File string
			Line           int
		}
		var r struct {
			Events []struct {
				Kind, Detail, Command, Signal, Address string
				Frames                                 []frame
			}
		}
		fixture.Check(t, json.Unmarshal([]byte(b.In(t).Must("report", b.ID)), &r))
		// Neither timeout nor its call to prctl may have come after the crash.
		e := r.Events[len(r.Events)-1]
		if got := strings.Join([]string{e.Kind, e.Detail, e.Command, e.Signal, e.Address}, " "); got != "crash null-pointer pie SIGSEGV 0x0" ||
			len(e.Frames) != 2 || e.Frames[0] != (frame{"parse", "crash.c", 20}) || e.Frames[1].Function != "main" {
			t.Errorf("got %+v", e)
		}
	})
	check("PIE", programs.Crashes("pie"))
	check("static and optimised", programs.Crashes("static"), "--user", "1000")

	const null = ` crashed: SIGSEGV at address 0x0 \(a null pointer\)`
	check("less to go by", []programs.Case{
		{Command: "/.csbx/run ./bare library", Status: 139, Stderr: `csbx: "bare"` + null + " in measure inside strlen, called from main; compile with -g .*"},
		{Command: "/.csbx/run ./stripped null", Status: 139, Stderr: `csbx: "stripped"` + null + " in a function with no name; compile with -g .*"},
		{Command: "/.csbx/run ./damaged null", Status: 139, Stderr: `csbx: "damaged"` + null},
		{Command: "/.csbx/run ./huge null", Status: 139, Stderr: `csbx: "huge"` + null},
		{Command: "/.csbx/run ./pie 139", Status: 139, Stderr: "^$"},
	})
	check("sanitizers", programs.Sanitizers())
	check("core files", []programs.Case{
		{Command: "mkdir /tmp/none; cd /tmp/none; /programs/pie null; test ! -e core"},
		{Command: "ulimit -c unlimited; mkdir /tmp/kept; cd /tmp/kept; /programs/pie null; readelf -n core >&2; stat -c %u:%a core >&2", Stderr: "(?s)NT_PRSTATUS.*\n1000:600\n"},
		{Command: "ulimit -c 16; mkdir /tmp/cut; cd /tmp/cut; /programs/pie null; wc -c <core >&2", Stderr: "(?m)^8192$"},
		{Command: "ulimit -c unlimited; cd /usr; /programs/pie null; test ! -e core"},
	}, "--user", "1000")
}

func TestNoProfileKeepsTheKernelsCores(t *testing.T) {
	b := fixture.Shell(t, "cat /proc/sys/kernel/core_pattern; /probes/ok_abort >/dev/null")
	b.Bind(probeDir(t), "/probes", "ro")
	if got, r := b.Run(), reportOf(t, b); got.Stdout != "core\n" || len(r.Events) > 0 {
		t.Errorf("%v\n%+v", got, r)
	}
}

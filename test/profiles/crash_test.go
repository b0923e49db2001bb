package profiles

import (
	"encoding/json"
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
	fixture.OnHost(t, "unshare", "--mount", "sh", "-c", inImage, b.Rootfs, dir, script)
}

func TestProgramsUnderBuild(t *testing.T) {
	b := confine(t, fixture.New(t, fixture.GCC, "sleep", "86400"), "c-build")
	dir := programs.Mount(t, b)
	compile(t, b, dir, `gcc -w -g -o pie crash.c; gcc -o harmless harmless.c
		gcc -g -fsanitize=address -o asan sanitized.c; gcc -g -fsanitize=thread -o tsan sanitized.c`)
	fixture.WriteFile(t, dir+"/busybox", fixture.ReadFile(t, fixture.Cached("roots", string(fixture.Busybox), "bin/busybox")), 0o755)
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
	// guest/internal/crash tests the others. These need the kernel's core, the filter and the confined unwinder.
	crashes := slices.DeleteFunc(programs.Crashes("pie"), func(c programs.Case) bool {
		return !slices.Contains([]string{"null", "thread-recursion", "system", "popen", "socket"}, strings.Fields(c.Command)[2])
	})
	check("crashes", append(crashes, programs.Case{Command: "/.csbx/run ./pie 139", Status: 139, Stderr: "^$"}), "--user", "1000")
	check("sanitizers", programs.Sanitizers())
	check("core files", []programs.Case{
		{Command: "mkdir /tmp/none; cd /tmp/none; /programs/pie null; test ! -e core"},
		{Command: "ulimit -c unlimited; mkdir /tmp/kept; cd /tmp/kept; /programs/pie null; readelf -n core >&2; stat -c %u:%a core >&2", Stderr: "(?s)NT_PRSTATUS.*\n1000:600\n"},
		{Command: "ulimit -c 16; mkdir /tmp/cut; cd /tmp/cut; /programs/pie null; wc -c <core >&2", Stderr: "(?m)^8192$"},
		{Command: "ulimit -c unlimited; cd /usr; /programs/pie null; test ! -e core"},
	}, "--user", "1000")
}

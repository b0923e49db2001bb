package profiles

import (
	"encoding/json"
	"slices"
	"strings"
	"testing"

	"github.com/csbx/csbx/test/internal/fixture"
	"github.com/csbx/csbx/test/profiles/programs"
)

func TestProgramsUnderBuild(t *testing.T) {
	b := confine(t, fixture.New(t, fixture.GCC, "sleep", "86400"), "c-build")
	dir := programs.Mount(t, b)
	programs.Compile(t, b, dir, "gcc -w -g -o pie crash.c; gcc -o harmless harmless.c; cc=gcc"+programs.BuildSanitized)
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
			{Command: "/.csbx/run ./harmless dumps again", Status: 159, Stderr: `it called prctl\(PR_SET_DUMPABLE\)`},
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
	t.Run("a finding is the cause", func(t *testing.T) {
		file := t.TempDir() + "/result.json"
		got := b.In(t).Exec("/programs/asan overflow 2>/dev/null; exit $?", "--report", file)
		r := fixture.Decode[report](t, fixture.ReadFile(t, file))
		if got.Status != 1 || r.Outcome != "exited" || r.Cause != "sanitizer" || len(r.Events) != 1 || !r.has("sanitizer", "heap-buffer-overflow", "asan") {
			t.Errorf("%v\n%+v", got, r)
		}
	})
	check("AFL++", []programs.Case{
		{Command: "test $(cat /proc/sys/kernel/core_pattern) = core"},
		{Command: "__AFL_SHM_ID=1 /.csbx/run ./pie null", Status: 139, Stderr: "^$"},
		{Command: "__AFL_SHM_ID=1 ./asan overflow", Status: 134},
	})
	check("addresses", []programs.Case{{Command: sameAddresses, Status: 1}})
	check("core files", []programs.Case{
		{Command: "mkdir /tmp/none; cd /tmp/none; /programs/pie null; test ! -e core"},
		{Command: "ulimit -c unlimited; mkdir /tmp/kept; cd /tmp/kept; /programs/pie null; readelf -n core >&2; stat -c %u:%a core >&2", Stderr: "(?s)NT_PRSTATUS.*\n1000:600\n"},
		{Command: "ulimit -c 16; mkdir /tmp/cut; cd /tmp/cut; /programs/pie null; wc -c <core >&2", Stderr: "(?m)^8192$"},
		{Command: "ulimit -c unlimited; cd /usr; /programs/pie null; test ! -e core"},
	}, "--user", "1000")
}

const sameAddresses = `test "$(cat /proc/self/maps)" = "$(cat /proc/self/maps)"`

func TestProgramsUnderDebug(t *testing.T) {
	// This is the memory of c-build, whose snapshot it then starts from.
	b := confine(t, fixture.New(t, fixture.GCC, "sleep", "86400"), "c-debug", "kernel.aslr = false", "limits.memory = '1g'")
	programs.Compile(t, b, programs.Mount(t, b), "cc=gcc"+programs.BuildSanitized)
	b.Start()
	programs.Check(t, b, append(programs.LeakChecks(), programs.Case{Command: sameAddresses}))

	// Below the same file it asks for c-build, and so for random addresses.
	sidecar := fixture.Idle(t).Beside(b, "net")
	sidecar.Flags, sidecar.Spec.Annotations = b.Flags, map[string]string{"io.csbx.profile": "c-build"}
	fixture.ExpectRefusal(t, sidecar.Run(), "kernel.aslr")
}

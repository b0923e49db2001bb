package upgrade

import (
	"fmt"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"testing"

	"github.com/csbx/csbx/test/internal/fixture"
)

// TestTheReleasesProfilesLoad reads those that it ships, and the one in its manual.
func TestTheReleasesProfilesLoad(t *testing.T) {
	expectProfilesLoad(t, fixture.Released(t, "profiles"), strings.Join(fixture.CodeBlocks(t, fixture.Released(t, "docs", "profiles.md"), "toml"), "\n"))
}

// expectProfilesLoad reads a release's built-in profiles as a user's copies, and further texts.
func expectProfilesLoad(t *testing.T, dir string, texts ...string) {
	for _, name := range []string{"c-build", "c-run", "c-debug"} {
		// A user's file must extend a built-in profile, and only c-debug's heirs may allow ptrace.
		text := fixture.ReadFile(t, filepath.Join(dir, name+".toml"))
		texts = append(texts, fmt.Sprintf("extends = %q\n", name)+strings.Replace(text, `extends = "c-build"`, "", 1))
	}

	b := fixture.Idle(t)
	file := filepath.Join(b.Dir, "profile.toml")
	for _, text := range texts {
		fixture.WriteFile(t, file, text, 0o644)
		b.Must("profile", "show", file)
	}
}

// TestTheReleasesFilesMeanTheSame runs one container on each build.
func TestTheReleasesFilesMeanTheSame(t *testing.T) {
	release := fixture.Released(t, "bin", "csbx-runtime")
	// The config of today's build must name today's guest files, as installing it ensures.
	everyKey := func(runtime string) string {
		return fixture.ReadFile(t, first+"/config.toml") + "forward_sockets = [\"/run/none.sock\"]\ndisk_paths = []\n" +
			fmt.Sprintf("firecracker_dir = \"/usr/local/bin\"\nkernel = \"%s/guest/vmlinux\"\ninitramfs = \"%[1]s/guest/initramfs.cpio\"\n", filepath.Dir(runtime))
	}
	manual := func(string) string {
		return fixture.CodeBlocks(t, fixture.Released(t, "docs", "configuration.md"), "toml")[0]
	}
	const probe = `cd /sys/fs/cgroup; cat memory.max pids.max cpu.max; ulimit -n; ulimit -t; ulimit -v; nproc
		mkdir /tmp/d 2>&1; (mkfifo /tmp/f) 2>/dev/null; echo $?`
	for name, test := range map[string]struct {
		config func(runtime string) string
		// sign is a line of the output that shows that the files were read.
		sign string
	}{
		"every key":    {everyKey, "222"},
		"the manual's": {manual, "600"},
	} {
		t.Run(name, func(t *testing.T) {
			run := func(runtime string) fixture.Result {
				b := fixture.Shell(t, probe)
				fixture.WriteFile(t, b.Dir+"/config.toml", test.config(runtime), 0o644)
				fixture.WriteFile(t, b.Dir+"/profile.toml", fixture.ReadFile(t, first+"/profile.toml"), 0o644)
				b.Program, b.Flags = runtime, []string{"--config", b.Dir + "/config.toml"}
				return b.Run()
			}
			old, now := run(release), run(fixture.Runtime(t))
			if old.Status != 0 || !slices.Contains(strings.Split(old.Stdout, "\n"), test.sign) {
				t.Fatalf("the release did not use the files: %v", old)
			}
			if now.Status != 0 || now.Stdout != old.Stdout {
				t.Errorf("today's build gives %v\nand the release %v", now, old)
			}
		})
	}
}

// first has what 0.1.0 stored and printed. It stands for users' disks, and so must never change.
const first = "testdata/0.1.0"

func TestWhatTheFirstReleaseStoredOpensWhole(t *testing.T) {
	b, copied := fixture.Idle(t), filepath.Join(t.TempDir(), "copy")
	fixture.Check(t, os.CopyFS(copied, os.DirFS(first)))
	b.StateRoot, b.Env = copied+"/root", []string{"CSBX_DATA_DIR=" + copied + "/data"}
	for _, subcommand := range []string{"state", "report"} {
		expectAllOf(t, subcommand, fixture.ReadFile(t, filepath.Join(first, subcommand+".out")), b.Must(subcommand, "job"))
	}
	expectProfilesLoad(t, first+"/profiles")
}

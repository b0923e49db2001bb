package cgroupfiles

import (
	"os"
	"path/filepath"
	"slices"
	"testing"
)

func TestUndo(t *testing.T) {
	for _, test := range []struct {
		saved file
		now   string
		want  []string
	}{
		{file{"pids.max", "max\n", ""}, "max\n", nil},
		{file{"cpu.max", "max 100000\n", ""}, "5000 10000\n", []string{"max 100000\n"}},
		{file{"cpuset.cpus", "\n", "0-3\n"}, "\n", nil},
		{file{"cpuset.cpus", "\n", "0-3\n"}, "1\n", []string{"0-3\n"}},
		{file{"blkio.throttle.read_bps_device", "8:16 5\n", ""}, "8:1 7\n8:16 9\n", []string{"8:1 0", "8:16 5\n"}},
		{file{"io.weight", "default 100\n", ""}, "default 50\n8:0 9\n", []string{"8:0 default", "default 100\n"}},
	} {
		if got := test.saved.undo(test.now); !slices.Equal(got, test.want) {
			t.Errorf("%+v, now %q: got %q, want %q", test.saved, test.now, got, test.want)
		}
	}
}

func TestRestoreCoversLimitsAndUnifiedFiles(t *testing.T) {
	dir := t.TempDir()
	write := func(text string) {
		for _, name := range []string{"memory.max", "memory.oom.group", "cgroup.procs"} {
			if err := os.WriteFile(filepath.Join(dir, name), []byte(text), 0o644); err != nil {
				t.Fatal(err)
			}
		}
	}
	write("old\n")
	saved := Save([]string{dir}, map[string]string{"memory.oom.group": "1", "no.such": "1"})
	write("new\n")
	if err := saved.Restore(); err != nil {
		t.Fatal(err)
	}
	for name, want := range map[string]string{"memory.max": "old\n", "memory.oom.group": "old\n", "cgroup.procs": "new\n"} {
		if got, _ := os.ReadFile(filepath.Join(dir, name)); string(got) != want {
			t.Errorf("%s has %q, want %q", name, got, want)
		}
	}
}

// Package cgroupfiles undoes a change to a cgroup's limits, on the host or in
// the guest. Setting the old limits again would not do: a limit that was unset
// is not written, and so would keep its new value.
package cgroupfiles

import (
	"errors"
	"os"
	"path/filepath"
	"slices"
	"strings"
)

// limits are the files that an update can change, in either version of cgroups.
var limits = []string{
	"memory.max", "memory.high", "memory.low", "memory.swap.max", "pids.max",
	"cpu.idle", "cpu.weight", "cpu.shares", "cpu.max", "cpu.max.burst",
	"cpu.cfs_period_us", "cpu.cfs_quota_us", "cpu.rt_period_us", "cpu.rt_runtime_us",
	"cpuset.cpus", "cpuset.mems",
}

// deviceLimits have a line for each device, which writing this value removes.
var deviceLimits = map[string]string{
	"io.max": "rbps=max wbps=max riops=max wiops=max", "io.weight": "default", "io.bfq.weight": "default",
	"blkio.weight": "", "blkio.bfq.weight": "", "blkio.weight_device": "0", "blkio.bfq.weight_device": "default",
	"blkio.throttle.read_bps_device": "0", "blkio.throttle.write_bps_device": "0",
	"blkio.throttle.read_iops_device": "0", "blkio.throttle.write_iops_device": "0",
}

// Saved is what a cgroup's files held.
type Saved struct{ files []file }

type file struct {
	path, text string
	// inherited is what an empty cpuset stood for.
	inherited string
}

// Save reads the limits in a cgroup's directories, and the further files that
// linux.resources.unified names.
func Save(dirs []string, unified map[string]string) Saved {
	names := slices.Clone(limits)
	for _, more := range []map[string]string{deviceLimits, unified} {
		for name := range more {
			if filepath.Base(name) == name && !slices.Contains(names, name) {
				names = append(names, name)
			}
		}
	}
	var saved Saved
	for _, dir := range dirs {
		for _, name := range names {
			path := filepath.Join(dir, name)
			text, err := os.ReadFile(path)
			if err != nil {
				continue // The file is another controller's, or holds no setting.
			}
			inherited, _ := os.ReadFile(path + ".effective") // Only a cpuset has one.
			saved.files = append(saved.files, file{path, string(text), string(inherited)})
		}
	}
	return saved
}

// Restore writes back what has changed.
func (s Saved) Restore() (err error) {
	// The kernel refuses some values until another file is back, such as a quota below the burst.
	for range 2 {
		err = nil
		for _, f := range s.files {
			err = errors.Join(err, f.restore())
		}
		if err == nil {
			break
		}
	}
	return err
}

func (f file) restore() error {
	now, err := os.ReadFile(f.path)
	if err != nil {
		return err
	}
	for _, line := range f.undo(string(now)) {
		err = errors.Join(err, os.WriteFile(f.path, []byte(line), 0))
	}
	return err
}

// undo returns the writes that take the file back from what it holds now.
func (f file) undo(now string) (writes []string) {
	if now == f.text {
		return nil
	}
	if strings.TrimSpace(f.text) == "" && f.inherited != "" {
		// A cpuset that has processes cannot be emptied again.
		return []string{f.inherited}
	}
	for line := range strings.Lines(now) {
		device, _, _ := strings.Cut(line, " ")
		if none := deviceLimits[filepath.Base(f.path)]; none != "" && !strings.Contains("\n"+f.text, "\n"+device+" ") {
			writes = append(writes, device+" "+none)
		}
	}
	return slices.AppendSeq(writes, strings.Lines(f.text))
}

package preflight

import "testing"

func TestHostSettings(t *testing.T) {
	type files = map[string]string
	const (
		instances, watches = "proc/sys/fs/inotify/max_user_instances", "proc/sys/fs/inotify/max_user_watches"
		v2, release        = "sys/fs/cgroup/cgroup.controllers", "proc/sys/kernel/osrelease"
		period, swaps      = "sys/module/kvm/parameters/min_timer_period_us", "Filename Type Size Used Priority\n"
	)
	for _, test := range []struct {
		probe func(Host) (string, error)
		files files
		warns bool
		want  string
	}{
		{Host.Inotify, files{instances: "128\n", watches: "60000\n"}, false, "128 instances"},
		{Host.Inotify, files{instances: "16\n", watches: "60000\n"}, true, "max_user_instances"},
		{Host.Inotify, files{instances: "128\n", watches: "8192\n"}, true, "max_user_watches"},
		{Host.Swap, files{"proc/swaps": swaps}, false, "none"},
		{Host.Swap, files{"proc/swaps": swaps + "/dev/zram0 partition 1 0 9\n"}, false, "none"},
		{Host.Swap, files{"proc/swaps": swaps + "/dev/zram0 partition 1 0 9\n/swapfile file 1 0 -2\n"}, true, "/swapfile"},
		{Host.KSM, nil, false, "off"},
		{Host.KSM, files{"sys/kernel/mm/ksm/run": "1\n"}, true, "write 2"},
		{Host.SMT, files{"sys/devices/system/cpu/smt/active": "0\n"}, false, "off"},
		{Host.SMT, files{"sys/devices/system/cpu/smt/active": "1\n"}, true, "nosmt"},
		{Host.CgroupSpeed, files{release: "6.12.0\n"}, true, "cgroup v1"},
		{Host.CgroupSpeed, files{v2: "", release: "6.12.0\n"}, false, "v2"},
		{Host.CgroupSpeed, files{v2: "", release: "6.1.0-9-amd64\n"}, true, "favordynmods"},
		{Host.CgroupSpeed, files{v2: "", release: "6.1.0\n", "proc/mounts": "cgroup2 /sys/fs/cgroup cgroup2 rw,favordynmods 0 0\n"}, false, "v2"},
		{Host.Timer, files{period: "200\n"}, true, "kvm-pit"},
		{Host.Timer, files{period: "1000\n"}, false, "1000"},
	} {
		found, err := test.probe(Host{tree(t, test.files)})
		if expect(t, found, err, test.want); (err != nil) != test.warns {
			t.Errorf("%q: got %q, %v", test.files, found, err)
		}
	}
}

// A sysctl gives nothing to a second read, so a short first one loses the rest.
func TestASysctlIsReadWhole(t *testing.T) {
	if limit, _ := (Host{"/"}).number("proc/sys/kernel/pid_max"); limit < 301 {
		t.Errorf("pid_max is %d, which is below the kernel's least", limit)
	}
}

package engines

import "strconv"

func hostIPC(s *session) {
	s.host.WriteFile(s.t, "/dev/shm/of-the-host", "")
	defer s.host.Must(s.t, "rm", "-f", "/dev/shm/of-the-host", "/dev/shm/of-the-container")
	s.startIdle("--ipc host")
	size, err := strconv.Atoi(s.sh("dd if=/dev/zero of=/dev/shm/of-the-container bs=1M count=70; df -m /dev/shm | awk 'NR > 1 { print $2 }'"))
	s.check(err)
	s.want("/dev/shm has over 1 GiB", size > 1024, true)
	s.want("its files", s.sh("ls /dev/shm"), "of-the-container")
	s.want("the host's files", s.host.Run(s.t, "", "test", "-e", "/dev/shm/of-the-container").Code, 1)
	if s.viaShim {
		s.host.Must(s.t, "sh", "-c", "grep -q -e '--ipc host.*private' /run/containerd/io.containerd.runtime.v2.task/*/*/log.json")
	}
}

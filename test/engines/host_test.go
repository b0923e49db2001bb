package engines

import (
	"slices"
	"strings"

	"github.com/csbx/csbx/test/internal/daemon"
)

// countInotify counts the instances of the host's processes, but for the file
// server's, which are charged to the sandbox's own user.
const countInotify = `for p in /proc/[0-9]*; do
	grep -qa 'csbx-[f]ileserver' $p/cmdline || find $p/fd -lname anon_inode:inotify
done 2>/dev/null | wc -l`

// hostResources looks at what a container takes from its host.
func hostResources(s *session) {
	instances := s.host.Must(s.t, "sh", "-c", countInotify)
	s.startIdle("--oom-score-adj 500")
	s.execFacts("", []fact{{"cat /proc/1/oom_score_adj", "500"}, {"nproc", ""}})

	// On csbx these are the monitor, the file server and the VMM.
	pids := strings.Fields(s.must("top main -o pid"))[1:]
	for _, pid := range pids {
		s.want("oom_score_adj of "+s.host.Must(s.t, "cat", "/proc/"+pid+"/comm"), s.host.Must(s.t, "cat", "/proc/"+pid+"/oom_score_adj"), 500)
	}
	if s.csbx { // The stock shim takes one on cgroup v2.
		s.want("the VMM is among them", slices.Contains(pids, s.onlyProcess("qemu-system|firecracker")), true)
		s.want("root's inotify instances", s.host.Must(s.t, "sh", "-c", countInotify), instances)
	}

	s.must("update --cpuset-cpus 0 main")
	s.execFacts("", []fact{{"nproc", "1"}})
}

func zlibUnderCBuild(s *session) {
	s.host.Must(s.t, "cp", "-RT", daemon.Cached(s.t, "src/zlib"), s.dir)
	s.host.Must(s.t, "chown", "-R", "1234:5678", s.dir)
	result := s.try("run --rm --runtime csbx-c-build -u 1234:5678 -v "+s.dir+":/w -w /w", gcc, "sh", "-ec", "CFLAGS=-O0 ./configure; make test")
	s.want("exit code", result.Status, 0)
	s.wantMatch("stdout", result.Stdout, `(?s)\*\*\* zlib test OK \*\*\*.*\*\*\* zlib shared test OK \*\*\*`)
	s.want("the owners on the host", s.host.Must(s.t, "sh", "-c", `find "$0" -printf '%U:%G\n' | sort -u`, s.dir), "1234:5678")
	s.wantMatch("the library on the host", s.read("libz.a"), `(?s)^!<arch>.*inflateInit`)
}

// recursiveMake builds lz4 in a bind mount. Each make looks at files that were
// written a moment ago, and warns if they are from the future.
func recursiveMake(s *session) {
	s.host.Must(s.t, "cp", "-RT", daemon.Cached(s.t, "src/lz4"), s.dir)
	runtime := "runc"
	if s.csbx {
		runtime = "csbx-c-build"
	}
	result := s.try("run --rm --runtime "+runtime+" -v "+s.dir+":/w -w /w", gcc, "sh", "-ec",
		"make CFLAGS=-O0 lz4; make CFLAGS=-O0 lz4; ./lz4 -q README.md packed")
	s.want("exit code", result.Status, 0)
	s.same("stdout", result.Stdout)
	s.same("stderr", result.Stderr)
	s.wantMatch("the recursion", result.Stdout, `make\[1\]: Entering directory '/w/programs'`)
	s.want("the program, on the host", s.host.Must(s.t, s.path("lz4"), "-dc", s.path("packed")), s.read("README.md"))
}

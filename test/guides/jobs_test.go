package guides

import (
	"regexp"
	"strings"
	"testing"

	"github.com/csbx/csbx/test/internal/fixture"
	"github.com/csbx/csbx/test/internal/manual"
)

var ci = register(manual.Guide{Path: "docs/guides/ci.md", Exceptions: append(
	unlessOnKVM(manual.Exception{
		Text: "ci-tools dockerd", Instead: "ci-tools sh -c '" + fixture.PatientDockerd[2] + "'", Reason: "the page says so for emulation",
	}),
	preinstalled("apt-get update && apt-get install -y docker.io docker-cli"),
	manual.Exception{Text: "systemctl restart docker", Skip: true, Reason: noSystemd},
)})

func TestCI(t *testing.T) {
	long(t)
	m := newMachine(t)
	m.pulled(t, "debian:13", string(fixture.CI), "--exclude", "./usr/share", "--exclude", "podman*", "--exclude", "buildah", "--exclude", "cli-plugins")
	r := m.install(t, ci)
	r.UpTo("systemctl restart docker")
	m.dockerd.Stop(t)
	m.Env = append(m.Env, m.Must(t, "sed", "-n", "s/^Environment=//p", "/etc/systemd/system/docker.service.d/csbx.conf"))
	m.dockerd.Start(t)
	r.Finish()
}

var agents = register(manual.Guide{Path: "docs/guides/agents.md", Exceptions: []manual.Exception{{
	Text: "pip install swe-rex", Reason: "the workstation has no network, so the base image has the package in /opt",
	Instead: `cd /opt/swe-rex/image && pwd >/usr/lib/python3/dist-packages/swe-rex.pth &&` +
		` sed '1c #!/usr/bin/python3' bin/swerex-remote | install /dev/stdin /bin/swerex-remote`,
}}})

// projectWithPatches passes its check only with b.patch.
const projectWithPatches = `mkdir ~/twice; cd ~/twice
	printf 'test: test.o twice.o\n\t$(CC) -o $@ $^\ncheck: test\n\t./test\n' >Makefile
	echo 'int twice(int); int main(void) { return twice(3) != 6; }' >test.c
	echo 'int twice(int n) { return n; }' >twice.c
	for try in 'a n * n' 'b n + n' 'c n + 2'; do
		sed "s/n;/${try#? };/" twice.c | diff -u --label a/twice.c --label b/twice.c twice.c - >${try%% *}.patch || true
	done`

func TestAgents(t *testing.T) {
	m := newMachine(t)
	m.pulledGCC(t)
	m.publishZlib(t)
	r := m.install(t, agents)
	r.UpTo("--name base")
	r.Run(projectWithPatches)
	forks := r.Next()
	for words, want := range map[string]int{"-o test.o": 1, "-o twice.o": 4, ".patch fails": 2, "b.patch fails": 0} {
		fixture.Expect(t, "lines with "+words, strings.Count(forks, words), want)
	}

	long(t)
	useHarness := func(name string) {
		m.Lend(t, harness(t, name), "/opt/"+name)
		r.Run("export PYTHONPATH=$(echo /opt/" + name + "/lib/python*/site-packages)")
	}
	useHarness("inspect-ai")
	r.UpTo("-t swe-rex")
	useHarness("swe-rex")
	m.pulled(t, "python:3.11", "python-bookworm", "/opt/swe-rex/image")
	r.Finish()
}

var findingBugs = register(manual.Guide{
	Path:       "docs/guides/finding-bugs.md",
	Varies:     regexp.MustCompile(`#\d+|\$1 = \d+`), // The frame, and the length that the fuzzer came to.
	Exceptions: []manual.Exception{preinstalled("apt-get update && apt-get install -y clang libclang-rt-dev llvm gdb")},
})

func TestFindingBugs(t *testing.T) {
	long(t)
	m := newMachine(t)
	m.pulled(t, "debian:13", "tools-trixie", "--exclude", "cmake*", "--exclude", "valgrind", "--exclude", "cc1",
		"--exclude", "libLLVM[A-Z]*.a", "--exclude", "./usr/include/llvm*")
	m.publishZlib(t)
	m.install(t, findingBugs).Finish()
}

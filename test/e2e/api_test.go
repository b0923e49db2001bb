package e2e

import (
	"bytes"
	"errors"
	"fmt"
	"io"
	"os"
	"os/exec"
	"os/signal"
	"path/filepath"
	"regexp"
	"slices"
	"strings"
	"testing"
	"time"

	"github.com/opencontainers/runtime-spec/specs-go"
	"github.com/sirupsen/logrus"
	"golang.org/x/sys/unix"

	"github.com/csbx/csbx/pkg/container"
	"github.com/csbx/csbx/test/internal/fixture"
)

// guestConfig returns a configuration for a program that is not beside the guest's files.
func guestConfig(t *testing.T) string {
	guest, path := filepath.Join(fixture.Runtime(t), "../guest"), filepath.Join(t.TempDir(), "config.toml")
	fixture.WriteFile(t, path, fmt.Sprintf("kernel = %q\ninitramfs = %q\nwarm_start = false", guest+"/vmlinux", guest+"/initramfs.cpio"), 0o644)
	return path
}

func TestTheGoExampleRuns(t *testing.T) {
	b := fixture.Shell(t, "echo hello; exit 3")
	b.Save()
	example := exec.Command(filepath.Join(b.Program, "../.stage/pkg/container/example"), b.Dir, b.ID)
	example.Env = append(os.Environ(), "CSBX_CONFIG="+guestConfig(t))
	// It uses the default root, and this mount namespace is the tests' own.
	fixture.Mount(t, container.DefaultRoot, "tmpfs", "")
	if output, err := example.CombinedOutput(); err != nil || string(output) != "hello\n"+b.ID+" ended with the status 3\n" {
		t.Errorf("got %q (%v)", output, err)
	}
}

// traits returns what the threads of this process have that a library might
// change. Threads that are alike count once.
func traits(t *testing.T) []string {
	var all []string
	wanted := regexp.MustCompile(`(?m)^(Umask|Uid|SigIgn|SigCgt|CapEff|NoNewPrivs|Seccomp|Cpus_allowed_list):.*`)
	threads, err := filepath.Glob("/proc/self/task/*")
	fixture.Check(t, err)
	for _, thread := range threads {
		status, _ := os.ReadFile(thread + "/status") // A thread may have ended.
		all = append(all, wanted.FindAllString(string(status), -1)...)
		for _, link := range []string{"cwd", "root", "ns/net", "ns/mnt"} {
			if target, err := os.Readlink(filepath.Join(thread, link)); err == nil {
				all = append(all, link+" "+target)
			}
		}
	}
	all = append(all, fixture.ReadFile(t, "/proc/self/oom_score_adj"), fixture.ReadFile(t, "/proc/self/cgroup"))
	slices.Sort(all)
	return slices.Compact(all)
}

func TestAGoProgramIsLeftAsItWas(t *testing.T) {
	b := fixture.Idle(t)
	b.Spec.Process.OOMScoreAdj = new(700)
	b.Spec.Process.ApparmorProfile = "docker-default" // For a line in the log.
	b.Spec.Hooks = &specs.Hooks{CreateContainer: []specs.Hook{{Path: "/bin/sh", Args: []string{"sh", "-c", "echo in the root >hooked"}}}}
	b.Save()
	var pipe [2]int
	fixture.Check(t, unix.Pipe2(pipe[:], unix.O_NONBLOCK)) // Not close-on-exec.
	reader, writer := os.NewFile(uintptr(pipe[0]), "reader"), os.NewFile(uintptr(pipe[1]), "writer")
	defer reader.Close()
	signal.Ignore(unix.SIGUSR2)
	defer signal.Reset(unix.SIGUSR2)
	var standardLog bytes.Buffer
	logrus.SetOutput(&standardLog)
	defer logrus.SetOutput(os.Stderr)
	log, logErr := os.Create(b.Dir + "/log")
	output, outputErr := os.Create(b.Dir + "/output")
	fixture.Check(t, errors.Join(logErr, outputErr))
	defer log.Close()
	defer output.Close()
	before := traits(t)

	runtime, err := container.NewRuntime(container.Options{Root: b.StateRoot, ConfigFile: guestConfig(t), Log: log})
	fixture.Check(t, err)
	job, first, err := runtime.Create(t.Context(), b.ID, container.CreateOptions{Bundle: b.Dir, IO: container.IO{Stdout: output, Stderr: output}})
	fixture.Check(t, err)
	defer job.Close()
	fixture.Check(t, job.Start(t.Context()))
	run := func(io container.IO, args ...string) *container.Process {
		spec := job.Process()
		spec.Args, io.Stdout, io.Stderr = args, output, output
		process, err := job.Exec(t.Context(), container.ExecOptions{Process: &spec, IO: io})
		fixture.Check(t, err)
		return process
	}
	background := run(container.IO{}, "sleep", "86400")
	if status, err := run(container.IO{Foreground: true}, "cat", "/hooked").Wait(); status != 0 || err != nil {
		t.Errorf("the exec gave %d (%v)", status, err)
	}

	if after := traits(t); !slices.Equal(before, after) {
		t.Errorf("the program had %q\nand now has     %q", before, after)
	}
	if flags, err := unix.FcntlInt(uintptr(pipe[1]), unix.F_GETFD, 0); err != nil || flags != 0 {
		t.Errorf("its descriptor has the flags %#x (%v)", flags, err)
	}
	writer.Close()
	fixture.Check(t, reader.SetReadDeadline(time.Now().Add(time.Minute)))
	if _, err := reader.Read(make([]byte, 1)); !errors.Is(err, io.EOF) {
		t.Errorf("a helper keeps the program's pipe open: %v", err)
	}
	if logged := fixture.ReadFile(t, log.Name()); standardLog.Len() > 0 || !strings.Contains(logged, "docker-default") {
		t.Errorf("the program's own log has %q, and the runtime's %q", &standardLog, logged)
	}

	fixture.Check(t, job.Delete(t.Context()))
	for _, process := range []*container.Process{background, first} {
		if status, err := process.Wait(); status == 0 || err != nil {
			t.Errorf("a killed process gave %d (%v)", status, err)
		}
	}
	if got := fixture.ReadFile(t, output.Name()); !strings.HasPrefix(got, "in the root\n") {
		t.Errorf("the output is %q", got)
	}
}

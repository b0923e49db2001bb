package checkpoint

import (
	"bytes"
	"compress/gzip"
	"errors"
	"io"
	"os"
	"path/filepath"
	"reflect"
	"strings"
	"testing"
	"time"

	"github.com/opencontainers/runtime-spec/specs-go"

	"github.com/csbx/csbx/pkg/internal/bundle"
	"github.com/csbx/csbx/pkg/internal/hostproc"
	"github.com/csbx/csbx/pkg/internal/settings"
	"github.com/csbx/csbx/pkg/internal/vmm"
	"github.com/csbx/csbx/test/unit"
)

var check = unit.Check

func wantError(t *testing.T, what string, err error, text string) {
	t.Helper()
	if err == nil || !strings.Contains(err.Error(), text) {
		t.Errorf("%s gave %v, want %q", what, err, text)
	}
}

func exampleSpec() *specs.Spec {
	return &specs.Spec{
		Root: &specs.Root{Path: "rootfs"},
		Process: &specs.Process{
			Args: []string{"sh"}, User: specs.User{UID: 1, AdditionalGids: []uint32{3, 2}},
			Capabilities: &specs.LinuxCapabilities{Bounding: []string{"CAP_KILL", "CAP_CHOWN"}},
			Rlimits:      []specs.POSIXRlimit{{Type: "RLIMIT_NOFILE", Soft: 1, Hard: 2}},
		},
		Mounts: []specs.Mount{{Destination: "/w", Source: "/a", Options: []string{"rbind", "ro"}}, {Destination: "/proc", Type: "proc"}},
		Linux: &specs.Linux{
			Namespaces:  []specs.LinuxNamespace{{Type: specs.NetworkNamespace, Path: "/a"}},
			UIDMappings: []specs.LinuxIDMapping{{HostID: 1, Size: 2}},
			Devices:     []specs.LinuxDevice{{Path: "/dev/fuse", Type: "c", Major: 10, Minor: 229}},
			Resources:   &specs.LinuxResources{Devices: []specs.LinuxDeviceCgroup{{Access: "rwm"}}},
			Seccomp: &specs.LinuxSeccomp{DefaultAction: specs.ActErrno, Syscalls: []specs.LinuxSyscall{
				{Names: []string{"read"}, Action: specs.ActAllow, Args: []specs.LinuxSeccompArg{{Value: 1, Op: specs.OpEqualTo}}},
			}},
		},
	}
}

func exampleManifest() Manifest {
	return Manifest{
		Container: "job1", Created: time.Date(2026, 1, 2, 3, 4, 5, 0, time.UTC),
		Origin: Origin{
			Protocol: 3, VMM: settings.Firecracker, Hostname: "job", Terms: TermsOf(exampleSpec()),
			Machine: vmm.Machine{MemoryMiB: 256, CPUs: 1, Disk: &vmm.Disk{Bytes: 1 << 20, IOPS: 5}},
		},
		CPU: CPU{Model: "One", Instructions: []string{"avx"}}, Size: bundle.Size{MemoryMiB: 384, CPUs: 1},
		Profile: "c-build", ProfileOrigin: []string{"c-build"}, Egress: &[]string{}, WallClock: time.Minute,
		Resources: specs.LinuxResources{Pids: &specs.LinuxPids{Limit: new(int64(9))}},
	}
}

func exampleRequest() Request {
	m := exampleManifest()
	return Request{VMM: m.VMM, CPU: m.CPU, Terms: m.Terms, Profile: m.Profile, ProfileOrigin: m.ProfileOrigin}
}

// exampleParts has zeros before, between and after its data, and ends inside a block.
func exampleParts() map[Part][]byte {
	memory := make([]byte, 100*formatOneBlock+5)
	copy(memory[3*formatOneBlock-2:], "across")
	copy(memory[50*formatOneBlock:], "later")
	return map[Part][]byte{State: []byte("state"), Memory: memory, Disk: make([]byte, formatOneBlock), Files: []byte("{}")}
}

func fileOf(t testing.TB, size int64, pieces map[int64]string) *os.File {
	file, err := os.Create(filepath.Join(t.TempDir(), "part"))
	check(t, err, file.Truncate(size))
	t.Cleanup(func() { file.Close() })
	for at, piece := range pieces {
		_, err = file.WriteAt([]byte(piece), at)
		check(t, err)
	}
	return file
}

func draftOf(t testing.TB, dir string) *Draft {
	draft, err := NewDraft(dir)
	check(t, err)
	t.Cleanup(draft.Close)
	for part, content := range exampleParts() {
		check(t, draft.Add(t.Context(), part, fileOf(t, 0, map[int64]string{0: string(content)})))
	}
	return draft
}

func save(t testing.TB) (dir string, content []byte) {
	dir = t.TempDir()
	check(t, draftOf(t, dir).Commit(exampleManifest()))
	content, err := os.ReadFile(filepath.Join(dir, FileName))
	check(t, err)
	return dir, content
}

func load(t testing.TB, dir, store string) (*Image, string, error) {
	image, err := Open(dir)
	if err != nil {
		return nil, "", err
	}
	t.Cleanup(image.Close)
	unpacked, err := image.Unpack(t.Context(), store, hostproc.Process{})
	return image, unpacked, err
}

func expectExample(t *testing.T, dir string) {
	t.Helper()
	image, unpacked, err := load(t, dir, t.TempDir())
	check(t, err)
	check(t, image.Admit(exampleRequest()))
	if image.Sections = nil; !reflect.DeepEqual(image.Manifest, exampleManifest()) {
		t.Errorf("got %+v\nwant %+v", image.Manifest, exampleManifest())
	}
	expectParts(t, unpacked)
}

func expectParts(t *testing.T, unpacked string) {
	t.Helper()
	for part, want := range exampleParts() {
		if got, err := os.ReadFile(filepath.Join(unpacked, string(part))); !bytes.Equal(got, want) {
			t.Errorf("%s has %d of %d bytes: %v", part, len(got), len(want), err)
		}
	}
}

func TestACheckpointHoldsItsPartsWithoutTheirZeros(t *testing.T) {
	dir, content := save(t)
	expectExample(t, dir)
	if len(content) > 6*blockSize {
		t.Errorf("five blocks of data take %d bytes", len(content))
	}
}

// If this fails, stored checkpoints no longer open, or their bundles no longer
// match. That goes for a new protocol.Version too: teach restore the old one.
func TestFormatOneStillOpens(t *testing.T) {
	stored, err := os.Open("testdata/format-1.gz")
	check(t, err)
	defer stored.Close()
	unzipped, err := gzip.NewReader(stored)
	check(t, err)
	content, err := io.ReadAll(unzipped)
	dir := t.TempDir()
	check(t, err, os.WriteFile(filepath.Join(dir, FileName), content, 0o600))
	expectExample(t, dir)
}

func TestDamageAnywhereIsFound(t *testing.T) {
	dir, content := save(t)
	// A whole copy in the store must not hide it.
	store := t.TempDir()
	_, _, err := load(t, dir, store)
	check(t, err)
	try := func(content []byte) error {
		dir := t.TempDir()
		check(t, os.WriteFile(filepath.Join(dir, FileName), content, 0o600))
		_, _, err := load(t, dir, store)
		return err
	}
	for at := 0; at < len(content); at += 1 + min(at/8, 4001, (len(content)-at)/8) {
		wantError(t, "a cut", try(content[:at]), "cut short")
		flipped := bytes.Clone(content)
		flipped[at] ^= 0x10
		wantError(t, "a flipped bit", try(flipped), "cannot be used")
	}
	newer := bytes.Clone(content)
	newer[len(magic)+3] = Format + 1
	wantError(t, "a later format", try(newer), "use the newer csbx")
	wantError(t, "one of CRIU's", try([]byte("\x16\x31\x31\x58\x0c")), "the runtime that made it")
	check(t, try(content))
}

func TestADraftReplacesACheckpointOnlyWhenCommitted(t *testing.T) {
	dir, _ := save(t)
	next := exampleManifest()
	next.Container = "job2"
	expect := func(want string) {
		t.Helper()
		image, _, err := load(t, dir, t.TempDir())
		check(t, err)
		if entries, _ := os.ReadDir(dir); image.Container != want || len(entries) != 1 {
			t.Errorf("the folder has %v, from %s", entries, image.Container)
		}
	}
	draft := draftOf(t, dir)
	expect("job1")
	check(t, os.WriteFile(filepath.Join(dir, nextName), nil, 0o600), draft.Commit(next))
	expect("job2")
}

func TestAdmit(t *testing.T) {
	spec := func(change func(*specs.Spec)) func(*Request) {
		return func(r *Request) {
			changed := exampleSpec()
			change(changed)
			r.Terms = TermsOf(changed)
		}
	}
	for _, c := range []struct {
		want   string
		change func(*Request)
	}{
		{"", func(r *Request) { r.CPU.Instructions = []string{"avx2", "avx"} }},
		{"", func(r *Request) { Set(r.Terms, "of a later release", true) }},
		{"", spec(func(s *specs.Spec) {
			s.Hostname, s.Root.Path, s.Process.Args, s.Process.Env = "other", "other", []string{"other"}, []string{"A=b"}
			s.Mounts[0].Source, s.Linux.Namespaces[0].Path, s.Linux.Sysctl = "/b", "/b", map[string]string{}
			s.Mounts[0], s.Mounts[1] = s.Mounts[1], s.Mounts[0]
			s.Mounts[0].Options = []string{"private"}
			s.Process.Capabilities.Bounding, s.Process.User.AdditionalGids = []string{"CAP_CHOWN", "CAP_KILL"}, []uint32{2, 3}
		})},
		{"restore it with --vmm firecracker", func(r *Request) { r.VMM = settings.QEMU }},
		{`this host has "Two"`, func(r *Request) { r.CPU.Model = "Two" }},
		{`a CPU with "avx"`, func(r *Request) { r.CPU.Instructions = nil }},
		{"this one's is none", func(r *Request) { r.Profile, r.ProfileOrigin = "", nil }},
		{"is not as it was", func(r *Request) { r.ProfileOrigin = []string{"digest"} }},
		{"in the list of mounts,", spec(func(s *specs.Spec) { s.Mounts = append(s.Mounts, specs.Mount{Destination: "/more"}) })},
		{`in the mount on "/w",`, spec(func(s *specs.Spec) { s.Mounts[0].Options = []string{"rbind"} })},
		{"in linux.seccomp, process.user,", spec(func(s *specs.Spec) { s.Linux.Seccomp, s.Process.User.UID = nil, 0 })},
		{"linux.maskedPaths", spec(func(s *specs.Spec) { s.Linux.MaskedPaths = []string{"/proc/keys"} })},
		{"process.noNewPrivileges", spec(func(s *specs.Spec) { s.Process.NoNewPrivileges = true })},
		{"root.readonly", spec(func(s *specs.Spec) { s.Root.Readonly = true })},
	} {
		manifest, request := exampleManifest(), exampleRequest()
		c.change(&request)
		if err := manifest.admit(request); c.want == "" {
			check(t, err)
		} else {
			wantError(t, "the request", err, c.want)
		}
	}
}

func TestACPUIsItsModelAndItsInstructions(t *testing.T) {
	got := parseCPU(strings.NewReader("model\t\t: 85\nmodel name\t: Some CPU @ 2.00GHz\nflags\t\t: fpu sse2 pti avx512f md_clear\n\nmodel name\t: Other\n"))
	if want := (CPU{"Some CPU @ 2.00GHz", []string{"sse2", "avx512f"}}); !reflect.DeepEqual(got, want) {
		t.Errorf("got %v", got)
	}
}

func TestAFailedRestoreNamesWhatItNeeds(t *testing.T) {
	made, failure := Host{VMM: "1.16.1", Kernel: "6.1.0"}, errors.New("no")
	for _, c := range []struct {
		made, here Host
		want       string
	}{
		{made, Host{"1.17.0", "6.1.0"}, "needs Firecracker 1.16.1 on Linux 6.1.0, which made it, and this host has Firecracker 1.17.0 on Linux 6.1.0; install that Firecracker"},
		{made, Host{"1.16.1", "6.12.0"}, "; boot Linux 6.1.0"},
		{Host{}, made, "is of csbx 0.2.0"},
		{made, made, "no"},
	} {
		manifest := exampleManifest()
		manifest.Host = c.made
		err := manifest.Explain(failure, c.here)
		if wantError(t, "the restore", err, c.want); !errors.Is(err, failure) || (c.made == c.here) != (err.Error() == "no") {
			t.Errorf("got %v", err)
		}
	}
}

func TestOnlyRootsOwnFileMayNamePaths(t *testing.T) {
	dir, _ := save(t)
	image, err := Open(dir)
	check(t, err, image.CheckOwner(), image.file.Chmod(0o620))
	defer image.Close()
	wantError(t, "a group's file", image.CheckOwner(), "other than root")
	check(t, image.file.Chmod(0o600), image.file.Chown(1, 0))
	wantError(t, "a user's file", image.CheckOwner(), "other than root")
}

package crash

import (
	"bytes"
	"debug/elf"
	"encoding/binary"
	"fmt"
	"io"
	"math"
	"os"
	"os/exec"
	"path"
	"regexp"
	"runtime"
	"slices"
	"strings"
	"syscall"
	"testing"
	"testing/fstest"
	"unsafe"

	"golang.org/x/sys/unix"

	"github.com/csbx/csbx/guest/internal/backtrace"
	"github.com/csbx/csbx/guest/internal/unwind"
	"github.com/csbx/csbx/pkg/protocol"
	"github.com/csbx/csbx/test/unit"
)

// crashSource is also built by the tests that have a VM, with other compilers.
const crashSource = "../../../test/profiles/programs/sources/crash.c"

var check = unit.Check

func compile(t *testing.T, args ...string) string {
	if _, err := exec.LookPath("gcc"); err != nil || os.Getuid() != 0 {
		t.Skip("it takes gcc, and root to open a process's mapped files")
	}
	program := t.TempDir() + "/program"
	if output, err := exec.Command("gcc", append([]string{"-w", "-o", program}, args...)...).CombinedOutput(); err != nil {
		t.Fatalf("%v: %s", err, output)
	}
	return program
}

// encodeCore returns the start of the core that the kernel would write.
func encodeCore(n notes) []byte {
	le := binary.LittleEndian
	core, _ := binary.Append(nil, le, elf.Header64{Ident: [elf.EI_NIDENT]byte{elf.EI_CLASS: byte(elf.ELFCLASS64)}})
	core, _ = binary.Append(core, le, elf.Prog64{Type: uint32(elf.PT_NOTE), Off: uint64(len(core) + binary.Size(elf.Prog64{}))})
	for i, note := range []any{n.status, n.process, n.signal} {
		kind := []uint32{uint32(elf.NT_PRSTATUS), uint32(elf.NT_PRPSINFO), noteSignal}[i]
		core, _ = binary.Append(core, le, []uint32{5, uint32(binary.Size(note)), kind, 0, 0})
		core, _ = binary.Append(core, le, note)
	}
	return core
}

// deniedCalls are those at which a traced program counts as killed by its filter.
var deniedCalls = map[string]map[uint64]string{
	"system": {unix.SYS_CLONE: "clone"},
	"fork":   {unix.SYS_CLONE: "clone"},
	"socket": {unix.SYS_SOCKET: "socket"},
}

// runToCrash stops a program under ptrace where the kernel would dump its core,
// and captures it there. The host's own core_pattern is not the test's to change.
func runToCrash(t *testing.T, program, how string) (*Snapshot, protocol.Event) {
	runtime.LockOSThread() // The tracer is a thread.
	defer runtime.UnlockOSThread()
	pid, err := syscall.ForkExec(program, []string{program, how}, &syscall.ProcAttr{Sys: &syscall.SysProcAttr{Ptrace: true, Setpgid: true}})
	check(t, err)
	defer func() {
		for err := unix.Kill(pid, unix.SIGKILL); err == nil; {
			_, err = unix.Wait4(-pid, nil, unix.WALL, nil)
		}
	}()
	check(t, unix.Prlimit(pid, unix.RLIMIT_STACK, &unix.Rlimit{Cur: 1 << 20, Max: 1 << 20}, nil))
	const atCall = unix.SIGTRAP | 0x80
	for {
		var status unix.WaitStatus
		thread, err := unix.Wait4(-pid, &status, unix.WALL, nil)
		if check(t, err); !status.Stopped() {
			t.Fatalf("%s: the program ended with %#x", how, status)
		}
		n, signal := notes{process: processInfo{PID: uint32(pid)}}, status.StopSignal()
		check(t, unix.PtraceGetRegs(thread, &n.status.Registers))
		if registers := &n.status.Registers; signal == atCall && registers.Orig_rax == unix.SYS_CLONE3 {
			registers.Orig_rax = math.MaxUint64 // It fails with ENOSYS, as under a profile.
			check(t, unix.PtraceSetRegs(thread, registers))
		}
		event := protocol.Event{Kind: protocol.EventCrash}
		if call := deniedCalls[how][n.status.Registers.Orig_rax]; signal == atCall && call != "" {
			event, signal = protocol.Event{Detail: call}, unix.SIGSYS
		}
		switch {
		case signal == atCall || signal == unix.SIGTRAP || signal == unix.SIGSTOP:
			check(t, unix.PtraceSetOptions(thread, unix.PTRACE_O_TRACECLONE|unix.PTRACE_O_TRACESYSGOOD|unix.PTRACE_O_EXITKILL))
			check(t, unix.PtraceSyscall(thread, 0))
			continue
		case signal == unix.SIGSEGV && how == "handled":
			check(t, unix.PtraceSyscall(thread, int(signal)))
			continue
		}
		var info [128]byte
		if _, _, errno := unix.Syscall6(unix.SYS_PTRACE, unix.PTRACE_GETSIGINFO, uintptr(thread), 0, uintptr(unsafe.Pointer(&info)), 0, 0); errno != 0 {
			t.Fatal(errno)
		}
		_, err = binary.Decode(info[:], binary.LittleEndian, &n.signal)
		check(t, err)
		return (&Dump{PID: pid, thread: thread, Signal: signal, core: io.NopCloser(bytes.NewReader(encodeCore(n)))}).Capture(), event
	}
}

// expect matches a summary of the event: its detail, the library's function and the
// program's own frames. In want, @name stands for the line that crash.c marks so.
func expect(t *testing.T, program, how, want string) {
	t.Helper()
	snapshot, event := runToCrash(t, program, how)
	var files []io.ReaderAt
	for _, file := range snapshot.files {
		defer file.Close()
		files = append(files, file)
	}
	trace, err := backtrace.Explain(snapshot.process, files[0], files[1:])
	check(t, err)
	event = snapshot.describe(event, trace)
	got := fmt.Sprintf("%s %s(%s):", event.Detail, event.Call, event.Argument)
	for _, f := range event.Frames {
		if f.Library == "" {
			got += fmt.Sprintf(" %s@%s:%d", f.Function, path.Base(f.File), f.Line)
		}
	}
	source, err := os.ReadFile(crashSource)
	check(t, err)
	want = regexp.MustCompile(`@[a-z_]+\b`).ReplaceAllStringFunc(want, func(mark string) string {
		marks := func(line string) bool { return strings.HasSuffix(line, "// "+mark) }
		return fmt.Sprint("@crash.c:", 1+slices.IndexFunc(strings.Split(string(source), "\n"), marks))
	})
	if !regexp.MustCompile("^" + want + "$").MatchString(got) {
		t.Errorf("%s: got %s, want %s", how, got, want)
	}
}

func TestEachCrashHasItsKindAndPlace(t *testing.T) {
	for _, flags := range []string{"-O0", "-O2 -static"} {
		t.Run(flags, func(t *testing.T) {
			program := compile(t, append(strings.Fields(flags), "-g", crashSource)...)
			for how, want := range map[string]string{
				"null":             `null-pointer \(\): parse@parse main@null`,
				"wild":             ` \(\): parse@parse main\S+`,
				"recursion":        `stack-overflow \(\):( recurse@recurse){32}`,
				"thread-recursion": `stack-overflow \(\):( recurse@recurse){32}`,
				"array":            `stack-overflow \(\): large@large main@array`,
				"division":         `division-by-zero \(\): divide@divide main@division`,
				"assert":           `failed-assert __assert_fail\(\): check@check main@assert`,
				"abort":            `abort abort\(\): give_up@give_up main@abort`,
				"free":             `corrupt-heap free\(\): release@release main@free`,
				"library":          `null-pointer strlen\(\): measure@measure main@library`,
				"function":         `null-pointer \(\): call@call main@function`,
				"inline":           `null-pointer \(\): inlined@inlined outer@outer main@inline`,
				"thread":           `null-pointer \(\): parse@parse worker@worker`,
				"handled":          `abort abort\(\): handler@handler parse@parse main@handled`,
				"system":           `clone system\(\): main@system`,
				"fork":             `clone fork\(\): main@fork`,
				"socket":           `socket socket\(AF_INET, SOCK_STREAM\): main@socket`,
			} {
				expect(t, program, how, want)
			}
		})
	}
}

func TestProgramsWithLessToGoBy(t *testing.T) {
	expect(t, compile(t, "-O2", crashSource), "library", `null-pointer strlen\(\): measure@\.:0 main@\.:0`)
	expect(t, compile(t, "-O2", "-s", crashSource), "null", `null-pointer \(\):( @\.:0)+`)
}

// The gcc image has its C++ library and headers in /usr/local, beside the user's own.
func TestAToolchainOutsideUsrIsNotTheProgram(t *testing.T) {
	dir := t.TempDir()
	check(t, os.CopyFS(dir, fstest.MapFS{
		"include/c++/14.2.0/vector": {Data: []byte("void length_error(void);\nstatic void reserve(void) { length_error(); }\n")},
		"runtime.c":                 {Data: []byte("void length_error(void) { abort(); }\n")},
		"mine.c":                    {Data: []byte("#include \"include/c++/14.2.0/vector\"\nvoid grow(void) { reserve(); }\n")},
		"user.c":                    {Data: []byte("void grow(void);\nint main(void) { grow(); }\n")},
	}))
	compile(t, "-shared", "-fPIC", "-include", "stdlib.h", "-o", dir+"/libstdc++.so.6", dir+"/runtime.c")
	compile(t, "-shared", "-fPIC", "-g", "-o", dir+"/libmine.so", dir+"/mine.c", dir+"/libstdc++.so.6")
	expect(t, compile(t, "-g", dir+"/user.c", dir+"/libmine.so"), "", `abort \w+\(\): grow[@]mine.c:2 main[@]user.c:2`)
}

// FuzzCore covers what the agent itself reads of a process that crashes.
func FuzzCore(f *testing.F) {
	f.Add(encodeCore(notes{signal: signalInfo{Code: 1}}), "1000-2000 r-xp 00000000 00:01 7  /a.out\n3000-4000 rw-p 00000000 00:00 0  [stack]\n")
	f.Fuzz(func(t *testing.T, core []byte, maps string) {
		n, err := readNotes(bytes.NewReader(core))
		if err != nil {
			return
		}
		stack, kept := readMaps(strings.NewReader(maps), n.registers()[unwind.SP])
		if len(slices.DeleteFunc(kept, func(m mapping) bool { return !strings.HasPrefix(m.Path, "/") })) > maxModules {
			t.Error("too many modules are kept")
		}
		s := Snapshot{signal: unix.SIGSEGV, notes: &n, stack: stack, process: unwind.Process{Registers: n.registers()}}
		for _, event := range []protocol.Event{{Kind: protocol.EventCrash}, {Detail: "socket"}, {Detail: "prctl"}, {Detail: "ioctl"}} {
			if s.describe(event, unwind.Trace{}).Fault == nil {
				t.Errorf("%+v has no fault", event)
			}
		}
	})
}

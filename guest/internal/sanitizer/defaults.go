package sanitizer

import (
	"encoding/binary"
	"errors"
	"maps"
	"os"
	"path"
	"path/filepath"
	"sync"

	"golang.org/x/sys/unix"

	"github.com/csbx/csbx/guest/internal/proc"
	"github.com/csbx/csbx/pkg/protocol"
)

// A sanitizer reads its variables after what is compiled in, and some after others, so
// an option in one would override the user's. The launcher therefore only names files,
// with include_if_exists, and the agent decides for each process which of them open.

// DefaultsDir has a file for each default, with the name of its first option.
const DefaultsDir = protocol.ConfinementDir + "/sanitizers"

// The files. The launcher names the first where there is no ptrace, the second where
// there are no child processes, and the rest always.
const (
	NoLeakCheck  = "detect_leaks=0"
	NoSymbolizer = "external_symbolizer_path="
	// KeepCores is for LLVM 19 and later, which set RLIMIT_CORE to 1. At that the kernel
	// pipes no core, and so a crash would have no line.
	KeepCores = "disable_coredump=0"
	// AbortAtLimit is for a sanitizer that cannot start under the address-space limit.
	// Only a signal gets that explained.
	AbortAtLimit = "abort_on_error=1"
	// ForAFL stands in for the defaults that AFL++ documents for its targets, and leaves
	// out once any sanitizer's variable is set. It refuses an LSAN_OPTIONS without this text.
	ForAFL = "symbolize=0"
)

const aflDefaults = ForAFL + " abort_on_error=1 allocator_may_return_null=1" +
	" handle_segv=0 handle_sigbus=0 handle_abort=0 handle_sigfpe=0 handle_sigill=0"

const (
	// shadowSize is the least address space in which a sanitizer can start.
	shadowSize = 16 << 40
	// maxDecisions bounds the opens that are decided at once.
	maxDecisions = 8
	// maxPrograms is how many processes' programs are remembered before those that have ended go.
	maxPrograms = 1024
)

// WriteDefaults adds [DefaultsDir] and the shown core_pattern to the directory that a
// container sees as /.csbx.
func WriteDefaults(parent string) error {
	dir := filepath.Join(parent, path.Base(DefaultsDir))
	write := func(file, text string) error {
		return errors.Join(os.WriteFile(file, []byte(text+"\n"), 0o444), os.Chmod(file, 0o444))
	}
	errs := []error{os.Mkdir(dir, 0o755), os.Chmod(dir, 0o755), write(filepath.Join(parent, path.Base(shownCorePattern)), "core")}
	for name, text := range map[string]string{
		NoLeakCheck: NoLeakCheck, NoSymbolizer: NoSymbolizer, KeepCores: KeepCores, AbortAtLimit: AbortAtLimit,
		ForAFL: aflDefaults + " include_if_exists=" + path.Join(DefaultsDir, NoLeakCheck),
	} {
		errs = append(errs, write(filepath.Join(dir, name), text))
	}
	return errors.Join(errs...)
}

// applies tells whether the default in a file is for this process.
func (p process) applies(file string) bool {
	switch file {
	case ForAFL:
		// AFL++ overrides what is compiled in.
		return p.fuzzed && !p.options.contradicts(aflDefaults)
	case AbortAtLimit:
		if !p.program.needsShadow || p.addressSpace >= shadowSize {
			return false
		}
	}
	return !p.options.contradicts(file) && !p.program.options.contradicts(file)
}

// gate holds each open of a default, and fails those that do not apply.
type gate struct {
	root  *root
	group *os.File
	turns chan struct{}
	known programCache

	mu       sync.Mutex
	programs map[int]string
}

func openGate(r *root) (*gate, error) {
	dir, err := r.find(DefaultsDir)
	if err != nil {
		return nil, err
	}
	defer unix.Close(dir)
	var stat unix.Stat_t
	if err := unix.Fstat(dir, &stat); err != nil {
		return nil, err
	}
	r.gated = stat.Dev
	// From a full queue the kernel would let an open pass. Each entry has a process waiting.
	const flags = unix.FAN_CLASS_CONTENT | unix.FAN_UNLIMITED_QUEUE | unix.FAN_CLOEXEC | unix.FAN_NONBLOCK
	fd, err := unix.FanotifyInit(flags, unix.O_RDONLY|unix.O_CLOEXEC)
	if err != nil {
		return nil, err
	}
	if err := unix.FanotifyMark(fd, unix.FAN_MARK_ADD, unix.FAN_OPEN_PERM|unix.FAN_EVENT_ON_CHILD, unix.AT_FDCWD, ownPath(dir)); err != nil {
		return nil, errors.Join(err, unix.Close(fd))
	}
	g := &gate{root: r, group: os.NewFile(uintptr(fd), "fanotify"), turns: make(chan struct{}, maxDecisions), programs: map[int]string{}}
	go func() {
		conn, err := g.group.SyscallConn()
		for err == nil {
			err = conn.Read(func(group uintptr) bool { return g.next(int(group)) })
		}
	}()
	return g, nil
}

// next starts on one open, and tells whether another may be waiting. Those that have no
// turn wait in the kernel, which forgets an open whose process is killed.
func (g *gate) next(group int) bool {
	g.turns <- struct{}{}
	var event unix.FanotifyEventMetadata
	data := make([]byte, binary.Size(event))
	if _, err := unix.Read(group, data); err != nil {
		<-g.turns
		return !errors.Is(err, unix.EAGAIN) // The kernel has then failed that open.
	}
	_, _ = binary.Decode(data, binary.NativeEndian, &event) // There are enough bytes.
	go func() {
		defer func() { <-g.turns }()
		name, _ := os.Readlink(ownPath(int(event.Fd))) // The descriptor is open.
		g.answer(event, g.inspect(int(event.Pid)).applies(path.Base(name)))
	}()
	return true
}

func (g *gate) answer(event unix.FanotifyEventMetadata, allow bool) {
	response := unix.FanotifyResponse{Fd: event.Fd, Response: unix.FAN_DENY}
	if allow {
		response.Response = unix.FAN_ALLOW
	}
	_ = binary.Write(g.group, binary.NativeEndian, response) // The process, or the container, may have ended.
	_ = unix.Close(int(event.Fd))
}

// remember notes a process's program, for a stack that has only its name.
func (g *gate) remember(pid int) {
	program, _ := os.Readlink(proc.Path(pid, "exe"))
	g.mu.Lock()
	defer g.mu.Unlock()
	if g.programs[pid] = program; len(g.programs)%maxPrograms == 0 {
		maps.DeleteFunc(g.programs, func(other int, _ string) bool { return proc.Command(other) == "" })
	}
}

func (g *gate) programOf(pid int) string {
	g.mu.Lock()
	defer g.mu.Unlock()
	return g.programs[pid]
}

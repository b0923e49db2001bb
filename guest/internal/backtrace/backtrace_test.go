package backtrace

import (
	"bytes"
	"debug/elf"
	"encoding/binary"
	"fmt"
	"io"
	"os"
	"os/exec"
	"runtime"
	"slices"
	"strings"
	"testing"

	"github.com/csbx/csbx/guest/internal/unwind"
)

// source is never run. RULE is a further rule for unwinding leaf.
const source = `volatile int sink; void imported(void);
static inline __attribute__((always_inline)) void inlined(void) { asm volatile(RULE "\n.globl fault\nfault: nop"); }
__attribute__((noinline)) void leaf(void) { inlined(); }
int main(void) { leaf(); asm volatile(".globl returned\nreturned: nop"); if (sink) imported(); return sink; }`

// build returns a program of a few KiB, with the PC and the stack of a crash in it.
func build(t testing.TB, rule string, flags ...string) (file []byte, pc uint64, stack []byte) {
	t.Helper()
	if _, err := exec.LookPath("gcc"); err != nil {
		t.Skip("gcc is not installed")
	}
	path := t.TempDir() + "/program"
	gcc := exec.Command("gcc", append(flags, "-g", "-O2", "-nostdlib", "-shared", "-fPIC", "-fno-semantic-interposition",
		"-Wl,-z,noseparate-code,-z,norelro,-z,max-page-size=16", "-DRULE=\""+rule+"\"", "-o", path, "-xc", "-")...)
	gcc.Stdin = strings.NewReader(source)
	if output, err := gcc.CombinedOutput(); err != nil {
		t.Fatalf("%v: %s", err, output)
	}
	file, err := os.ReadFile(path)
	if err != nil {
		t.Fatal(err)
	}
	symbols, _ := parse(t, file).Symbols()
	address := func(name string) uint64 {
		return symbols[slices.IndexFunc(symbols, func(s elf.Symbol) bool { return s.Name == name })].Value
	}
	return file, address("fault"), binary.LittleEndian.AppendUint64(nil, address("returned"))
}

func parse(t testing.TB, file []byte) *elf.File {
	parsed, err := elf.NewFile(bytes.NewReader(file))
	if err != nil {
		t.Fatal(err)
	}
	return parsed
}

// explainFile maps the file, and the stack too, at the address zero.
func explainFile(t *testing.T, file []byte, pc uint64, stack []byte) (unwind.Trace, error) {
	p := unwind.Process{Modules: []unwind.Module{{Path: "/program", End: uint64(len(file))}}}
	p.Registers[unwind.PC] = pc
	var before, after runtime.MemStats
	runtime.ReadMemStats(&before)
	trace, err := Explain(p, bytes.NewReader(stack), []io.ReaderAt{bytes.NewReader(file)})
	runtime.ReadMemStats(&after)
	if size := after.TotalAlloc - before.TotalAlloc; size > 4*maxTables {
		t.Errorf("a file of %d bytes took %d MiB", len(file), size>>20)
	}
	return trace, err
}

func TestUnusualRules(t *testing.T) {
	const whole, short = "[{inlined 2} {leaf 3} {main 4}]", "[{inlined 2} {leaf 3}]"
	for name, c := range map[string]struct{ rule, want string }{
		"none":                             {"", whole},
		"the size of arguments, as in C++": {".cfi_escape 0x2e, 16", whole},
		"an expression":                    {".cfi_escape 0x0f, 2, 0x77, 8", whole},
		"an unknown one":                   {".cfi_escape 0x2d, 0", short},
		"an expression that loops":         {".cfi_escape 0x0f, 3, 0x2f, 0xfd, 0xff", short},
		"a constant of 1 GiB":              {".cfi_escape 0x0f, 6, 0x9e, 0x80, 0x80, 0x80, 0x80, 4", short},
	} {
		file, pc, stack := build(t, c.rule)
		trace, err := explainFile(t, file, pc, stack)
		var frames []string
		for _, f := range trace.Frames {
			frames = append(frames, fmt.Sprintf("{%s %d}", f.Function, f.Line))
		}
		if got := fmt.Sprint(frames); got != c.want || err != nil {
			t.Errorf("%s: got %s, %v; want %s", name, got, err, c.want)
		}
	}
}

func TestDamagedAndOversizedTablesAreRefused(t *testing.T) {
	file, pc, stack := build(t, "")
	parsed := parse(t, file)
	damaged, huge := bytes.Clone(file), bytes.Clone(file)
	rules := parsed.Section(".eh_frame")
	copy(damaged[rules.Offset:], bytes.Repeat([]byte{0xfe}, int(rules.Size)))
	const headersAt, headerSize, sizeAt = 0x28, 64, 32
	header := int(binary.LittleEndian.Uint64(file[headersAt:])) + headerSize*slices.Index(parsed.Sections, parsed.Section(".debug_str"))
	binary.LittleEndian.PutUint64(huge[header+sizeAt:], 4<<30)
	for want, file := range map[string][]byte{"unknown CIE": damaged, "over the limit": huge} {
		if _, err := explainFile(t, file, pc, stack); err == nil || !strings.Contains(err.Error(), want) {
			t.Errorf("got %v, want %q", err, want)
		}
	}
}

// FuzzExplain wants an end, in bounded memory, whatever the file and the stack hold.
func FuzzExplain(f *testing.F) {
	for _, flags := range [][]string{nil, {"-gdwarf-4", "-gz", "-fno-plt"}, {"-fno-asynchronous-unwind-tables"}} {
		file, pc, stack := build(f, ".cfi_escape 0x0f, 2, 0x77, 8", flags...)
		f.Add(file, pc, stack)
		f.Add(file, uint64(len(file)), stack) // a call through a bad pointer
	}
	f.Fuzz(func(t *testing.T, file []byte, pc uint64, stack []byte) {
		trace, err := explainFile(t, file, pc, stack)
		if len(trace.Frames) > MaxFrames || err != nil && len(trace.Frames) > 0 {
			t.Errorf("got %d frames and %v", len(trace.Frames), err)
		}
	})
}

package sanitizer

import (
	"io"
	"os"
	"path"
	"slices"
	"strings"

	"golang.org/x/sys/unix"

	"github.com/csbx/csbx/guest/internal/proc"
)

const (
	separators = " ,:\n\t\r"
	// maxIncludes and maxInclude bound the files of options that are read for a process.
	maxIncludes = 8
	maxInclude  = 64 << 10
)

type option struct{ name, value string }

// options are in no order. Where the user's disagree, the sanitizer decides.
type options []option

// parseOptions reads a list as the sanitizers do, and returns nil for any other text.
func parseOptions(text string) (list options) {
	for {
		if text = strings.TrimLeft(text, separators); text == "" {
			return list
		}
		name, rest, ok := strings.Cut(text, "=")
		if !ok || name == "" || strings.Trim(name, "abcdefghijklmnopqrstuvwxyz0123456789_") != "" {
			return nil
		}
		var value string
		if strings.HasPrefix(rest, `"`) || strings.HasPrefix(rest, "'") {
			value, text, _ = strings.Cut(rest[1:], rest[:1])
		} else {
			end := strings.IndexAny(rest+" ", separators)
			value, text = rest[:end], rest[end:]
		}
		switch value {
		case "true", "yes":
			value = "1"
		case "false", "no":
			value = "0"
		}
		list = append(list, option{name, value})
	}
}

// contradicts tells whether one of the options gives another value to one of the defaults.
func (o options) contradicts(defaults string) bool {
	return slices.ContainsFunc(parseOptions(defaults), func(d option) bool {
		return slices.ContainsFunc(o, func(own option) bool { return own.name == d.name && own.value != d.value })
	})
}

// process is what decides which defaults one gets.
type process struct {
	// options are those of its environment and its arguments.
	options      options
	program      program
	fuzzed       bool
	addressSpace uint64
}

// IsFuzzed tells whether a process is a target of AFL++, which passes it shared memory.
func IsFuzzed(pid int) bool {
	return strings.Contains("\x00"+proc.Read(pid, "environ"), "\x00__AFL_SHM_ID=")
}

func (g *gate) inspect(pid int) process {
	g.remember(pid)
	limit := unix.Rlimit{Cur: unix.RLIM_INFINITY}
	_ = unix.Prlimit(pid, unix.RLIMIT_AS, nil, &limit) // It may have been killed.
	p := process{program: g.known.of(pid), fuzzed: IsFuzzed(pid), addressSpace: limit.Cur}
	p.options = g.withIncludes(pid, askedBy(proc.Read(pid, "environ"), proc.Read(pid, "cmdline")))
	p.program.options = g.withIncludes(pid, slices.Clone(p.program.options))
	return p
}

// askedBy takes the environment and the arguments as /proc has them.
func askedBy(environ, cmdline string) (asked options) {
	for variable := range strings.SplitSeq(environ, "\x00") {
		name, value, _ := strings.Cut(variable, "=")
		switch tool, setting, _ := strings.Cut(name, "SAN_"); {
		case !slices.Contains([]string{"A", "L", "M", "T", "UB"}, tool):
		case setting == "OPTIONS":
			asked = append(asked, parseOptions(value)...)
		case setting == "SYMBOLIZER_PATH":
			asked = append(asked, option{"external_symbolizer_path", value})
		}
	}
	// This is libFuzzer's flag.
	if strings.Contains(cmdline, "\x00-detect_leaks=1\x00") {
		asked = append(asked, leakCheck)
	}
	return asked
}

// withIncludes adds the options of the files that the options name.
func (g *gate) withIncludes(pid int, list options) options {
	for i, files := 0, 0; i < len(list) && files < maxIncludes; i++ {
		name := list[i].value
		if !slices.Contains([]string{"include", "include_if_exists"}, list[i].name) || path.Dir(name) == DefaultsDir {
			continue
		}
		files++
		if file := g.root.openFor(userOf(pid), expand(pid, name)); file != nil {
			text, _ := io.ReadAll(io.LimitReader(file, maxInclude)) // The sanitizer reports what cannot be read.
			file.Close()
			list = append(list, parseOptions(string(text))...)
		}
	}
	return list
}

// expand returns the absolute path that a process means by that of an include.
func expand(pid int, name string) string {
	program, _ := os.Readlink(proc.Path(pid, "exe"))
	pids := append(proc.Words{""}, proc.StatusOf(pid)["NSpid"]...)
	name = strings.NewReplacer("%b", path.Base(program), "%p", pids[len(pids)-1]).Replace(name)
	if dir, _ := os.Readlink(proc.Path(pid, "cwd")); !path.IsAbs(name) {
		return dir + "/" + name
	}
	return name
}

func userOf(pid int) user {
	// The ids are real, effective, saved, and for files.
	const forFiles, nobody = 3, 65534
	if status := proc.StatusOf(pid); len(status["Uid"]) > forFiles {
		return user{status["Uid"].Number(forFiles), status["Gid"].Number(forFiles)}
	}
	return user{nobody, nobody}
}

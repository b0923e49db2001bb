package main

import (
	"syscall"
	"unsafe"

	"golang.org/x/sys/unix"

	policy "github.com/csbx/csbx/guest/internal/launcher"
)

const usage = "usage: " + policy.Run + " [OPTION...] PROGRAM [ARGUMENT...]"

const help = usage + `

Runs PROGRAM with the system calls and per-process limits of the profile c-run:
threads, files and signals, but no child processes and no sockets.

  --cpu-time TIME    stop it after that much CPU time, such as 500ms or 2s
  --wall-clock TIME  stop it after that long
  --memory SIZE      stop it if it needs more memory, such as 64MiB
  --output SIZE      stop it if it writes more to stdout and stderr together
  --report FILE      write its result to FILE, as JSON
  --scratch          start it in an empty folder, which is removed at its end
  --sanitize         leave its address space as wide as the container's, as
                     AddressSanitizer and ThreadSanitizer need
  -h, --help         print this

A limit can only narrow the container's. The status is the program's, 128 plus
the signal that ended it, or 137 at one of these limits. It is 125 if this
command fails, 126 if PROGRAM cannot be run, and 127 if it is not found.

Example: ` + policy.Run + ` --cpu-time 1s --memory 64MiB --report result.json ./a.out
`

// options are those of /.csbx/run. The agent reads the values of the limits.
type options struct {
	// report ends in a NUL, which is beyond its length.
	report string
	// keep has the rlimits that stay as the container has them.
	keep rlimitSet
	// needsAgent says that there is an option which the launcher cannot obey alone.
	needsAgent, limitsOutput bool
	// words are the options for the agent, as they stand in a request.
	words  [policy.MaxRequest - maxName]byte
	length int
}

// maxName bounds the program's name in a request.
const maxName = 256

// parse reads the options, and returns the arguments from the program on.
func (o *options) parse(args []*byte) []*byte {
	for args[0] != nil && *args[0] == '-' {
		word := text(args[0])
		args = args[1:]
		if word == "--" {
			break
		}
		flag, value, hasValue := cut(word, '=')
		switch flag {
		case "--cpu-time", "--wall-clock", "--memory", "--output", "--report":
			if !hasValue && args[0] != nil {
				value, args = text(args[0]), args[1:]
			}
			if value == "" {
				die(statusFailed, flag, " needs a value; see "+policy.Run+" --help")
			}
			o.set(flag, value)
		default:
			o.set(word, "")
		}
	}
	if args[0] == nil {
		die(statusFailed, usage)
	}
	return args
}

func (o *options) set(flag, value string) {
	switch flag {
	case "-h", "--help":
		_, _ = call(syscall.SYS_WRITE, 1, address(unsafe.StringData(help)), uintptr(len(help)), 0)
		exit(0)
	case "--sanitize":
		o.keep |= 1 << unix.RLIMIT_AS
		return
	case "--report":
		o.report, o.needsAgent = value, true
		return
	case "--cpu-time":
		// The flag replaces c-run's limit, which may be the lower.
		o.keep |= 1 << unix.RLIMIT_CPU
	case "--output":
		o.limitsOutput = true
	case "--wall-clock", "--memory", "--" + policy.ScratchOption:
	default:
		die(statusFailed, "unknown option ", flag, "; see "+policy.Run+" --help")
	}
	o.needsAgent = true
	o.add(flag[len("--"):])
	o.add(value)
}

func (o *options) add(word string) {
	if o.length+1+len(word) > len(o.words) {
		die(statusFailed, "the options are too long")
	}
	o.length += 1 + copy(o.words[o.length+1:], word)
}

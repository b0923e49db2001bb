package main

import (
	"syscall"
	"unsafe"

	"golang.org/x/sys/unix"
)

const pointerSize = unsafe.Sizeof(uintptr(0))

// start is the program's entry point.
func start()

// Tools that read only Go see neither the linker use start, nor start call launch.
var _, _ = start, launch

// address is safe to keep, since no collector runs and the stack never moves.
func address[T any](p *T) uintptr { return uintptr(unsafe.Pointer(p)) }

// text returns a C string without copying it.
func text(p *byte) string {
	length := 0
	for *(*byte)(unsafe.Add(unsafe.Pointer(p), length)) != 0 {
		length++
	}
	return unsafe.String(p, length)
}

func call(number, a, b, c, d uintptr) (uintptr, syscall.Errno) {
	result, _, errno := syscall.RawSyscall6(number, a, b, c, d, 0, 0)
	return result, errno
}

// must makes a call without which the command may not start.
func must(action string, number, a, b, c, d uintptr) uintptr {
	result, errno := call(number, a, b, c, d)
	if errno != 0 {
		die(statusFailed, "the launcher cannot ", action, ": ", describe(errno))
	}
	return result
}

// describe avoids the errors for which Errno.Error would allocate.
func describe(errno syscall.Errno) string {
	const unnamedA, unnamedB = 41, 58
	if errno > unix.ERFKILL || errno == unnamedA || errno == unnamedB {
		return "unknown error"
	}
	return errno.Error()
}

// die writes one line to stderr and exits.
func die(status int, parts ...string) {
	writeLine("csbx: ", parts)
	exit(status)
}

// say writes one line to stderr.
func say(parts ...string) { writeLine("", parts) }

func writeLine(prefix string, parts []string) {
	var line [pipeBuffer]byte
	length := copy(line[:], prefix)
	for _, part := range parts {
		length += copy(line[length:len(line)-1], part)
	}
	line[length] = '\n'
	_ = writeAll(2, line[:length+1]) // There is nowhere else to say it.
}

func exit(status int) {
	_, _ = call(syscall.SYS_EXIT_GROUP, uintptr(status), 0, 0, 0)
}

func closeFile(fd uintptr) { _, _ = call(syscall.SYS_CLOSE, fd, 0, 0, 0) }

// aboveStdio moves a new descriptor out of the place of a closed stdio.
func aboveStdio(fd uintptr) uintptr {
	const firstFree = 3
	if fd >= firstFree {
		return fd
	}
	moved := must("move a descriptor", syscall.SYS_FCNTL, fd, unix.F_DUPFD_CLOEXEC, firstFree, 0)
	closeFile(fd)
	return moved
}

// statOf is zero for a closed descriptor.
func statOf(fd uintptr) (stat syscall.Stat_t) {
	_, _ = call(syscall.SYS_FSTAT, fd, address(&stat), 0, 0)
	return stat
}

func isRegular(stat *syscall.Stat_t) bool { return stat.Mode&unix.S_IFMT == unix.S_IFREG }

func sameFile(a, b uintptr) bool {
	first, second := statOf(a), statOf(b)
	return first.Dev == second.Dev && first.Ino == second.Ino
}

func writeAll(fd uintptr, data []byte) syscall.Errno {
	for len(data) > 0 {
		size, errno := call(syscall.SYS_WRITE, fd, address(&data[0]), uintptr(len(data)), 0)
		if errno != 0 {
			return errno
		}
		data = data[size:]
	}
	return 0
}

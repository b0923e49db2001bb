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
	var line [512]byte
	length := copy(line[:], "csbx: ")
	for _, part := range parts {
		length += copy(line[length:len(line)-1], part)
	}
	line[length] = '\n'
	_, _ = call(syscall.SYS_WRITE, 2, address(&line), uintptr(length+1), 0)
	exit(status)
}

func exit(status int) {
	_, _ = call(syscall.SYS_EXIT_GROUP, uintptr(status), 0, 0, 0)
}

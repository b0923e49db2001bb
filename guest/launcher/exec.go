package main

import (
	"syscall"
	"unsafe"

	"golang.org/x/sys/unix"
)

// execute becomes the program of that name, which ends in a NUL, and is sought
// in PATH if it has no slash.
func execute(name string, args []*byte, env **byte) {
	var errno syscall.Errno
	env = adviseSanitizers(env)
	if _, _, isPath := cut(name, '/'); isPath {
		_, errno = call(syscall.SYS_EXECVE, address(unsafe.StringData(name)), address(&args[0]), address(env), 0)
	} else if errno = searchPath(name, args, env); errno == unix.ENOENT {
		die(statusNotFound, "exec ", name, ": executable file not found in $PATH")
	}
	if errno == unix.ENOENT {
		die(statusNotFound, "exec ", name, ": ", describe(errno))
	}
	die(statusNotExecutable, "exec ", name, ": ", describe(errno))
}

// searchPath tries each folder in turn, and returns the most telling error.
func searchPath(name string, args []*byte, env **byte) syscall.Errno {
	result := unix.ENOENT
	for dirs, more := pathVariable(env); more; {
		var dir string
		if dir, dirs, more = cut(dirs, ':'); dir == "" {
			dir = "."
		}
		var path [unix.PathMax]byte
		if len(dir)+len("/")+len(name) >= len(path) {
			continue
		}
		path[copy(path[:], dir)] = '/'
		copy(path[len(dir)+1:], name)
		switch _, errno := call(syscall.SYS_EXECVE, address(&path), address(&args[0]), address(env), 0); errno {
		case unix.ENOENT, unix.ENOTDIR:
		case unix.EACCES:
			result = errno
		default:
			return errno
		}
	}
	return result
}

func pathVariable(env **byte) (string, bool) {
	for ; *env != nil; env = (**byte)(unsafe.Add(unsafe.Pointer(env), pointerSize)) {
		if name, value, _ := cut(text(*env), '='); name == "PATH" {
			return value, true
		}
	}
	return "", false
}

// cut is strings.Cut for one byte, with no need of the runtime's CPU probing.
func cut(s string, separator byte) (before, after string, found bool) {
	for i := range len(s) {
		if s[i] == separator {
			return s[:i], s[i+1:], true
		}
	}
	return s, "", false
}

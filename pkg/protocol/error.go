package protocol

import (
	"errors"
	"syscall"
)

// The failures that keep their identity from one process to another. So do
// [ErrTooManyProcesses] and [syscall.ENOSPC].
var (
	// ErrNotRunning is for a container that the sandbox does not have, or that is ending.
	ErrNotRunning = errors.New("container not running")
	// ErrUnsupported is for a method or a field that the sandbox does not know.
	ErrUnsupported = errors.New("the sandbox was started by an older csbx")
	// ErrNoBoot is for a guest that never came to wait for its host.
	ErrNoBoot = errors.New("the guest did not boot")
	// ErrVersion is for guest files of another [Version] than the host's.
	ErrVersion = errors.New("the guest's files do not match the runtime")
)

// Code names a kind of failure on the wire. A code is never reused.
type Code string

// errorCodes is in order of precedence, for an error that wraps several.
var errorCodes = []struct {
	code Code
	err  error
}{
	{"no-space", syscall.ENOSPC},
	{"version", ErrVersion},
	{"no-boot", ErrNoBoot},
	{"unsupported", ErrUnsupported},
	{"too-many-processes", ErrTooManyProcesses},
	{"not-running", ErrNotRunning},
}

// Error is a failure on its way to another process. The message is for people,
// and the code for [errors.Is].
type Error struct {
	Code    Code   `json:"code,omitempty"`
	Message string `json:"error,omitempty"`
}

// ErrorOf returns what crosses of err.
func ErrorOf(err error) Error {
	for _, known := range errorCodes {
		if errors.Is(err, known.err) {
			return Error{Code: known.code, Message: err.Error()}
		}
	}
	return Error{Message: err.Error()}
}

func (e Error) Error() string { return e.Message }

// Unwrap returns the error that the code stands for, if this build knows it.
func (e Error) Unwrap() error {
	for _, known := range errorCodes {
		if known.code == e.Code {
			return known.err
		}
	}
	return nil
}

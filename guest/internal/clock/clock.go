// Package clock moves the guest's real-time clock, for the agent and the relay.
package clock

import (
	"os"
	"time"

	"golang.org/x/sys/unix"
)

// lockPath is locked for each step, or two processes would both make up for
// the same lag.
const lockPath = "/run"

// MaxSlowdown is the most that the kernel allows, in parts per million.
const MaxSlowdown = 100_000

// Set is for a guest that has no workload yet.
func Set(now time.Time) error {
	spec := unix.NsecToTimespec(now.UnixNano())
	return os.NewSyscallError("clock_settime", unix.ClockSettime(unix.CLOCK_REALTIME, &spec))
}

// Monotonic reads a clock that no step moves.
func Monotonic() time.Duration {
	var now unix.Timespec
	_ = unix.ClockGettime(unix.CLOCK_MONOTONIC, &now) // It cannot fail.
	return time.Duration(now.Nano())
}

// CatchUp steps the clock forward to a time that the host has seen. If it is
// there already, that costs one reading.
func CatchUp(host time.Time) error {
	if !time.Now().Before(host) {
		return nil
	}
	return Step(func() time.Duration { return max(0, time.Until(host)) })
}

// Step moves the clock by what measure returns, while no other process does.
// Unlike setting it, this loses no time if the caller is held up.
func Step(measure func() time.Duration) error {
	lock, err := unix.Open(lockPath, unix.O_RDONLY|unix.O_CLOEXEC, 0)
	if err != nil {
		return os.NewSyscallError("open", err)
	}
	defer unix.Close(lock)
	if err := unix.Flock(lock, unix.LOCK_EX); err != nil {
		return os.NewSyscallError("flock", err)
	}
	// A child that is being started may have a copy of the descriptor.
	defer func() { _ = unix.Flock(lock, unix.LOCK_UN) }()
	step := measure()
	if step == 0 {
		return nil
	}
	offset := unix.NsecToTimespec(step.Nanoseconds())
	return adjust(unix.Timex{Modes: unix.ADJ_SETOFFSET | unix.ADJ_NANO, Time: unix.Timeval{Sec: offset.Sec, Usec: offset.Nsec}})
}

// Slow makes the clock run slow by so many parts per million, until the next call.
func Slow(parts int64) error {
	// A tick is 10,000 microseconds, so one less is 100 parts. The frequency is
	// in 65,536ths of a part.
	return adjust(unix.Timex{Modes: unix.ADJ_TICK | unix.ADJ_FREQUENCY, Tick: 10_000 - parts/100, Freq: -(parts % 100) << 16})
}

func adjust(change unix.Timex) error {
	_, err := unix.Adjtimex(&change)
	return os.NewSyscallError("adjtimex", err)
}

package fileserver

import (
	"bufio"
	"errors"
	"fmt"
	"os"
	"os/exec"
	"strconv"
	"strings"
	"sync"
	"testing"

	"golang.org/x/sys/unix"
)

func flock(f *os.File, how int) error {
	for {
		if err := unix.Flock(int(f.Fd()), how); !errors.Is(err, unix.EINTR) {
			return err
		}
	}
}

func lockRange(f *os.File, command int, kind int16, start, length int64) error {
	return unix.FcntlFlock(f.Fd(), command, &unix.Flock_t{Type: kind, Start: start, Len: length})
}

// threeViews returns one file as the host and two sandboxes see it.
func threeViews(t *testing.T) (host, first, second string) {
	_, host, first = shared(t)
	put(t, host+"/l", "0")
	return host + "/l", first + "/l", startSandbox(t, "").share(Export{Source: host}) + "/l"
}

func TestFlockHoldsEverywhere(t *testing.T) {
	host, first, second := threeViews(t)
	holder := open(t, first, os.O_RDONLY)
	check(t, flock(holder, unix.LOCK_EX))
	for _, path := range []string{host, first, second} {
		wantErr(t, path, flock(open(t, path, os.O_RDONLY), unix.LOCK_SH|unix.LOCK_NB), unix.EAGAIN)
	}
	waiter, got := open(t, second, os.O_RDONLY), make(chan error)
	go func() { got <- flock(waiter, unix.LOCK_EX) }()
	check(t, holder.Close())
	check(t, <-got)
}

func TestRangeLocksHoldEverywhere(t *testing.T) {
	host, first, second := threeViews(t)
	// The second descriptor makes the server move the read lock to a writable one.
	check(t, lockRange(open(t, first, os.O_RDONLY), unix.F_SETLK, unix.F_RDLCK, 0, 10))
	check(t, lockRange(open(t, first, os.O_RDWR), unix.F_SETLK, unix.F_WRLCK, 10, 10))
	for _, path := range []string{host, second} {
		f := open(t, path, os.O_RDWR)
		wantErr(t, "writing the read range", lockRange(f, unix.F_SETLK, unix.F_WRLCK, 5, 1), unix.EAGAIN)
		wantErr(t, "reading the write range", lockRange(f, unix.F_SETLK, unix.F_RDLCK, 19, 1), unix.EAGAIN)
		query := unix.Flock_t{Type: unix.F_RDLCK}
		check(t, unix.FcntlFlock(f.Fd(), unix.F_GETLK, &query))
		equal(t, "the lock in the way", [3]int64{int64(query.Type), query.Start, query.Len}, [3]int64{unix.F_WRLCK, 10, 10})
		check(t, lockRange(f, unix.F_SETLK, unix.F_RDLCK, 20, 0))
	}
	// Closing any descriptor drops all of a process's locks.
	check(t, open(t, first, os.O_RDONLY).Close())
	check(t, lockRange(open(t, host, os.O_RDWR), unix.F_SETLK, unix.F_WRLCK, 0, 20))
}

// As for a daemon's pid file, whose descriptor a child has inherited.
func TestAWriteLockGoesThoughADuplicateStaysOpen(t *testing.T) {
	eachKind(t, "", func(t *testing.T, _ *sandbox, host, guest string) {
		f := open(t, guest+"/pid", os.O_WRONLY|os.O_CREATE)
		duplicate := must(unix.FcntlInt(f.Fd(), unix.F_DUPFD_CLOEXEC, 0))(t)
		defer unix.Close(duplicate)
		check(t, lockRange(f, unix.F_SETLK, unix.F_WRLCK, 0, 0))
		onHost := open(t, host+"/pid", os.O_WRONLY)
		wantErr(t, "while it is held", lockRange(onHost, unix.F_SETLK, unix.F_WRLCK, 0, 0), unix.EAGAIN)
		check(t, f.Close())
		check(t, lockRange(onHost, unix.F_SETLK, unix.F_WRLCK, 0, 0))
	})
}

func TestBlockedLockStallsNothingAndCanBeKilled(t *testing.T) {
	if _, err := exec.LookPath("flock"); err != nil {
		t.Skip("flock is not installed")
	}
	_, host, guest := shared(t)
	check(t, flock(open(t, host+"/l", os.O_CREATE), unix.LOCK_EX))
	cmd := exec.Command("sh", "-c", `exec 9<"$0"; echo; exec flock 9`, guest+"/l")
	stdout := must(cmd.StdoutPipe())(t)
	check(t, cmd.Start())
	must(bufio.NewReader(stdout).ReadString('\n'))(t)
	eventually(t, "the process is in flock", func() bool {
		return strings.HasPrefix(get(t, fmt.Sprintf("/proc/%d/syscall", cmd.Process.Pid)), strconv.Itoa(unix.SYS_FLOCK)+" ")
	})
	put(t, guest+"/other", "served")
	check(t, cmd.Process.Kill())
	if cmd.Wait() == nil {
		t.Error("the process got a lock that the host holds")
	}
}

func TestLockHandsOverTheData(t *testing.T) {
	const turns = 100
	host, first, second := threeViews(t)
	increment := func(f *os.File) error {
		if err := flock(f, unix.LOCK_EX); err != nil {
			return err
		}
		text := make([]byte, 8)
		size, _ := f.ReadAt(text, 0)
		count, parseErr := strconv.Atoi(string(text[:size]))
		_, writeErr := f.WriteAt([]byte(strconv.Itoa(count+1)), 0)
		return errors.Join(parseErr, writeErr, flock(f, unix.LOCK_UN))
	}
	// In turns, so that every read follows a write from elsewhere; then in a race.
	files := []*os.File{open(t, host, os.O_RDWR), open(t, first, os.O_RDWR), open(t, second, os.O_RDWR)}
	for i := range 3 * turns {
		check(t, increment(files[i%3]))
	}
	var racers sync.WaitGroup
	for _, f := range files {
		racers.Go(func() {
			for range turns {
				if err := increment(f); err != nil {
					t.Error(err)
				}
			}
		})
	}
	racers.Wait()
	equal(t, "count", get(t, host), strconv.Itoa(6*turns))
}

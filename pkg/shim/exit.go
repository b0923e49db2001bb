package shim

import (
	"os/exec"
	goruntime "runtime"

	"github.com/containerd/containerd/sys/reaper"
	runc "github.com/containerd/go-runc"
)

// reapingMonitor hands go-runc the exit statuses that the shim's reaper collects.
type reapingMonitor struct {
	*reaper.Monitor
	// starts run on a thread that lasts as long as the shim.
	starts chan<- func()
}

func newReapingMonitor() reapingMonitor {
	starts := make(chan func())
	go func() {
		goruntime.LockOSThread()
		for start := range starts {
			start()
		}
	}()
	return reapingMonitor{reaper.Default, starts}
}

// StartLocked starts a command that has a parent-death signal, which fires when
// the starting thread ends. Any ordinary thread may: containerd's mount package
// uses one up for each image with many layers.
func (m reapingMonitor) StartLocked(cmd *exec.Cmd) (exits chan runc.Exit, err error) {
	started := make(chan struct{})
	m.starts <- func() {
		defer close(started)
		exits, err = m.Start(cmd)
	}
	<-started
	return exits, err
}

// exitWatch catches the exit of a process that has yet to be started. A short
// process can be reaped before its pid file has been read, so the watch begins
// first and remembers every exit until it learns the pid.
type exitWatch struct {
	pid    chan int
	status chan int
}

func watchExit() exitWatch {
	w := exitWatch{pid: make(chan int, 1), status: make(chan int, 1)}
	exits := reaper.Default.Subscribe()
	go func() {
		defer reaper.Default.Unsubscribe(exits)
		w.match(exits)
	}()
	return w
}

func (w exitWatch) match(exits <-chan runc.Exit) {
	early := map[int]int{}
	for {
		select {
		case exit := <-exits:
			early[exit.Pid] = exit.Status
		case pid, started := <-w.pid:
			if !started {
				return
			}
			status, exited := early[pid]
			for !exited {
				exit := <-exits
				status, exited = exit.Status, exit.Pid == pid
			}
			w.status <- status
			return
		}
	}
}

// wait returns the exit status of pid. Call either wait or cancel, once.
func (w exitWatch) wait(pid int) int {
	w.pid <- pid
	return <-w.status
}

func (w exitWatch) cancel() {
	close(w.pid)
}

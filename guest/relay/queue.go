package main

import (
	"sync"
	"sync/atomic"
)

// queue runs jobs in order, away from the main loop. It has no bound, because
// the loop must never wait for it: a job may be waiting for a reply.
type queue struct {
	mu      sync.Mutex
	jobs    []func()
	running atomic.Bool // written under mu
}

// runningQueues counts those that have a goroutine.
var runningQueues atomic.Int32

func (q *queue) add(job func()) {
	q.mu.Lock()
	defer q.mu.Unlock()
	q.jobs = append(q.jobs, job)
	if !q.running.Swap(true) {
		runningQueues.Add(1)
		go q.drain()
	}
}

func (q *queue) idle() bool { return !q.running.Load() }

func (q *queue) drain() {
	defer runningQueues.Add(-1)
	for {
		q.mu.Lock()
		jobs := q.jobs
		q.jobs = nil
		q.running.Store(len(jobs) > 0)
		q.mu.Unlock()
		if len(jobs) == 0 {
			return
		}
		for _, job := range jobs {
			job()
		}
	}
}

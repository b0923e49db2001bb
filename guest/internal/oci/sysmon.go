package oci

// The first thread that Go starts is its monitor. While the program makes system
// calls, that wakes every 20 µs to give their processors to other threads, and in
// a VM each wake costs several exits. So it is started with a timer slack. In
// libcontainer's init no other thread has work, and it may sleep until the kernel's
// next tick. In the agent, others may have to wait out two of its sleeps.
//
// Only inheritance can do that: the other way to reach a thread's slack is
// through /proc, which for an exec is the container's own.

/*
#cgo LDFLAGS: -Wl,--wrap=pthread_create
#include <pthread.h>
#include <stdlib.h>
#include <sys/prctl.h>

int __real_pthread_create(pthread_t *, const pthread_attr_t *, void *(*)(void *), void *);

int __wrap_pthread_create(pthread_t *thread, const pthread_attr_t *attr, void *(*run)(void *), void *arg) {
	const unsigned long init_ns = 10000000, agent_ns = 1000000, usual_ns = 50000;
	static int monitor_started;
	// The monitor starts threads too, and a workload would inherit their slack.
	unsigned long own = prctl(PR_GET_TIMERSLACK), slack = usual_ns;
	if (!__atomic_exchange_n(&monitor_started, 1, __ATOMIC_RELAXED))
		slack = getenv("_LIBCONTAINER_INITPIPE") || getenv("_CSBX_STANDBY") ? init_ns : agent_ns;
	prctl(PR_SET_TIMERSLACK, slack);
	int err = __real_pthread_create(thread, attr, run, arg);
	prctl(PR_SET_TIMERSLACK, own);
	return err;
}
*/
import "C"

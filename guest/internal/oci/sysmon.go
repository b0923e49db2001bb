package oci

// The first thread that Go starts is its monitor. While the program makes system
// calls, that wakes every 20 µs to give their processors to other threads. In
// libcontainer's init no other thread has work, and in a VM each wake costs
// several exits. So there the monitor is started with a timer slack, which lets
// it sleep until the kernel's next tick.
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
	const unsigned long slack_ns = 10000000, usual = 0;
	static int monitor_started;
	if (__atomic_exchange_n(&monitor_started, 1, __ATOMIC_RELAXED) || !(getenv("_LIBCONTAINER_INITPIPE") || getenv("_CSBX_STANDBY")))
		return __real_pthread_create(thread, attr, run, arg);
	prctl(PR_SET_TIMERSLACK, slack_ns);
	int err = __real_pthread_create(thread, attr, run, arg);
	prctl(PR_SET_TIMERSLACK, usual);
	return err;
}
*/
import "C"

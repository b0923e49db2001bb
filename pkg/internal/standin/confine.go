package standin

import (
	"golang.org/x/sys/unix"

	"github.com/csbx/csbx/pkg/internal/allowlist"
	"github.com/csbx/csbx/pkg/internal/confine"
	"github.com/csbx/csbx/pkg/internal/steps"
)

// SystemCalls are what a stand-in needs for its streams, its terminal and its
// journal. It can open no file.
var SystemCalls = allowlist.List{
	Calls:  "fallocate getpeername getsockname getsockopt pread64 shutdown",
	Ioctls: []uint64{unix.TIOCGWINSZ, unix.TCGETS},
}

// giveUpRights leaves the process with an empty root, a user, and [SystemCalls]. That
// root also protects the host from tools such as `nerdctl cp`, which take
// /proc/PID/root for the container's.
func giveUpRights(user int) error {
	return steps.InOrder(
		steps.To("enter an empty root", confine.EnterEmptyRoot),
		steps.To("become its user", func() error { return confine.Become(user) }),
		steps.To("load the seccomp filter", SystemCalls.Load))
}

// The relay carries FUSE messages between the guest's kernel and the host's
// file server. It is a process of its own so that nothing which waits for a
// shared file, such as the agent forking into a container, can stop it.
package main

import (
	"errors"
	"io"
	"os"

	"github.com/csbx/csbx/guest/internal/share/control"
)

func main() {
	// Writing back dirty pages frees memory, so the relay must outlive a shortage.
	// Lowering the score takes CAP_SYS_RESOURCE, which a guest always has.
	_ = os.WriteFile("/proc/self/oom_score_adj", []byte("-1000"), 0)

	if err := newRelay(control.RelayFD).run(); !errors.Is(err, io.EOF) {
		_, _ = os.Stderr.WriteString("file relay: " + err.Error() + "\n")
		os.Exit(1)
	}
}

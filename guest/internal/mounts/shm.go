package mounts

import (
	"errors"
	"fmt"
	"os"
	"path/filepath"
	"sync"

	"golang.org/x/sys/unix"

	"github.com/csbx/csbx/pkg/protocol"
)

const sharedMemoryDir = "/run/shm"

// sharedMemory is the file systems that containers share, and the host never sees.
type sharedMemory struct {
	mu    sync.Mutex
	users map[string]int
}

// mount returns the directory of one, which its first user mounts.
func (s *sharedMemory) mount(memory protocol.SharedMemory) (string, error) {
	dir := filepath.Join(sharedMemoryDir, memory.Key)
	s.mu.Lock()
	defer s.mu.Unlock()
	if s.users[dir] == 0 {
		options := fmt.Sprintf("mode=1777,size=%d", memory.Size)
		if err := errors.Join(os.MkdirAll(dir, 0o755), unix.Mount("shm", dir, "tmpfs", unix.MS_NOSUID|unix.MS_NODEV, options)); err != nil {
			return "", fmt.Errorf("mount shm in the guest: %w", err)
		}
	}
	s.users[dir]++
	return dir, nil
}

// release undoes one mount. The last frees the memory.
func (s *sharedMemory) release(dir string) error {
	s.mu.Lock()
	defer s.mu.Unlock()
	if s.users[dir]--; s.users[dir] > 0 {
		return nil
	}
	delete(s.users, dir)
	return errors.Join(unix.Unmount(dir, unix.MNT_DETACH), os.Remove(dir))
}

package profile

import (
	"bytes"
	"crypto/sha256"
	"fmt"
	"os"
	"path/filepath"

	seccomp "github.com/seccomp/libseccomp-golang"
	"golang.org/x/sys/unix"
)

// Cache is a folder that only root can write, and that keeps compiled filters:
// libseccomp takes tens of milliseconds over a profile. The zero Cache keeps none.
//
// An entry is a digest and a program. The digest covers the program, the rules
// and the compiler, so an entry that is damaged or was made for others is only a
// miss. Rules share 256 names, which bounds the folder.
type Cache string

// compile is [rules.compile], from the cache where it can be.
func (c Cache) compile(r rules) ([]byte, error) {
	var runtime unix.Stat_t
	if c == "" || unix.Stat("/proc/self/exe", &runtime) != nil {
		return r.compile()
	}
	major, minor, micro := seccomp.GetLibraryVersion()
	key := sha256.Sum256(fmt.Appendln(nil, runtime.Dev, runtime.Ino, runtime.Size, runtime.Ctim, major, minor, micro, r))
	digest := func(program []byte) []byte {
		sum := sha256.Sum256(append(key[:], program...))
		return sum[:]
	}
	path := filepath.Join(string(c), fmt.Sprintf("%02x", key[0]))
	if entry, _ := os.ReadFile(path); len(entry) > sha256.Size {
		if program := entry[sha256.Size:]; bytes.HasPrefix(entry, digest(program)) {
			return program, nil
		}
	}
	program, err := r.compile()
	if err == nil && os.MkdirAll(string(c), 0o700) == nil {
		_ = os.WriteFile(path, append(digest(program), program...), 0o600) // Only speed depends on it.
	}
	return program, err
}

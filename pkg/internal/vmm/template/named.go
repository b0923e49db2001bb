package template

import (
	"crypto/sha256"
	"fmt"
	"path/filepath"

	"github.com/csbx/csbx/pkg/internal/hostproc"
)

// Named returns the place for a snapshot of these files that comes from elsewhere,
// and that name identifies. Like any, it lasts for one boot of the host.
func Named(store, name string, files []string) Template {
	key := sha256.Sum256([]byte(hostproc.BootID() + "\n" + name))
	return Template{dir: filepath.Join(store, fmt.Sprintf("%x", key[:12])), files: files}
}

package fileserver

import (
	"os"

	"github.com/csbx/csbx/pkg/internal/helper"
)

// Main is going away.
func Main() error { helper.Dispatch(); return nil }

// Start is going away.
func Start(argv []string, control *os.File, user int) (*Server, error) {
	helper.Dispatch()
	return Launch(helper.Options{Args: argv[1:]}, control, user)
}

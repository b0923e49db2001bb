package fileserver

import "github.com/csbx/csbx/pkg/internal/helper"

// Main is going away.
func Main() error { helper.Dispatch(); return nil }

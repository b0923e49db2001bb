package e2e

import (
	"go/parser"
	"go/token"
	"io/fs"
	"path/filepath"
	"strings"
	"testing"

	"github.com/csbx/csbx/test/internal/fixture"
)

func TestHostAndGuestShareOnlyTheProtocol(t *testing.T) {
	const module = "github.com/csbx/csbx/"
	checked := 0
	for _, top := range []string{"cmd", "guest", "pkg"} {
		fixture.Check(t, filepath.WalkDir("../../"+top, func(path string, _ fs.DirEntry, err error) error {
			if err != nil || !strings.HasSuffix(path, ".go") || strings.HasSuffix(path, "_test.go") {
				return err
			}
			file, err := parser.ParseFile(token.NewFileSet(), path, nil, parser.ImportsOnly)
			if err != nil {
				return err
			}
			for _, spec := range file.Imports {
				imported, ours := strings.CutPrefix(strings.Trim(spec.Path.Value, `"`), module)
				if !ours {
					continue
				}
				checked++
				if !strings.HasPrefix(imported, "pkg/protocol") && (top == "guest") != strings.HasPrefix(imported, "guest/") {
					t.Errorf("%s imports %s", path, imported)
				}
			}
			return nil
		}))
	}
	if checked == 0 {
		t.Error("no import was found to check")
	}
}

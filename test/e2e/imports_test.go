package e2e

import (
	"go/ast"
	"go/parser"
	"go/token"
	"io/fs"
	"os"
	"path"
	"slices"
	"strings"
	"testing"

	"github.com/csbx/csbx/test/internal/fixture"
)

const module = "github.com/csbx/csbx/"

// source is a file of the product, with its path in the module.
type source struct {
	path string
	*ast.File
}

func sources(t *testing.T) (all []source) {
	t.Helper()
	for _, top := range []string{"cmd", "guest", "pkg"} {
		fixture.Check(t, fs.WalkDir(os.DirFS("../.."), top, func(name string, _ fs.DirEntry, err error) error {
			if err != nil || !strings.HasSuffix(name, ".go") || strings.HasSuffix(name, "_test.go") {
				return err
			}
			file, err := parser.ParseFile(token.NewFileSet(), "../../"+name, nil, parser.SkipObjectResolution)
			all = append(all, source{name, file})
			return err
		}))
	}
	return all
}

// imports returns the packages of this module that the file imports.
func (s source) imports() (ours []string) {
	for _, spec := range s.Imports {
		if imported, ok := strings.CutPrefix(strings.Trim(spec.Path.Value, `"`), module); ok {
			ours = append(ours, imported)
		}
	}
	return ours
}

func TestHostAndGuestShareOnlyTheProtocol(t *testing.T) {
	checked := 0
	for _, file := range sources(t) {
		for _, imported := range file.imports() {
			checked++
			if !strings.HasPrefix(imported, "pkg/protocol") && strings.HasPrefix(file.path, "guest/") != strings.HasPrefix(imported, "guest/") {
				t.Errorf("%s imports %s", file.path, imported)
			}
		}
	}
	if checked == 0 {
		t.Error("no import was found to check")
	}
}

func TestTheLayersLeadOneWay(t *testing.T) {
	const container, sandbox = "pkg/container", "pkg/internal/sandbox"
	importers := map[string][]string{
		container:                 {"cmd/csbx-runtime", "pkg/setup", "pkg/container/example"},
		sandbox:                   {container},
		"pkg/internal/plan":       {container, sandbox},
		"pkg/internal/state":      {container, sandbox},
		"pkg/internal/monitor":    {sandbox},
		"pkg/internal/hostsocket": {sandbox},
		"pkg/internal/fileserver": {sandbox, "pkg/internal/monitor"},
	}
	seen := map[string]bool{}
	for _, file := range sources(t) {
		for _, imported := range file.imports() {
			if allowed, ruled := importers[imported]; ruled {
				seen[imported] = true
				if !slices.Contains(allowed, path.Dir(file.path)) {
					t.Errorf("%s imports %s, which is only for %s", file.path, imported, allowed)
				}
			}
		}
	}
	if len(seen) != len(importers) {
		t.Errorf("of the packages with a rule, only these are imported: %v", seen)
	}
}

// A record tells by its fields VM and VMOwner, and a spec by bundle.PodOf.
func TestOnlyTheSandboxAsksWhoOwnsAVM(t *testing.T) {
	asked := map[string]bool{"VM": false, "VMOwner": false, "PodOf": false}
	for _, file := range sources(t) {
		dir := path.Dir(file.path)
		// By the test above, no other package can have a record.
		hasRecords := slices.Contains([]string{"pkg/container", "pkg/internal/state", "pkg/internal/sandbox"}, dir)
		ast.Inspect(file.File, func(node ast.Node) bool {
			selector, ok := node.(*ast.SelectorExpr)
			if !ok {
				return true
			}
			name := selector.Sel.Name
			if _, tells := asked[name]; tells && (hasRecords || name == "PodOf") {
				asked[name] = true
				if dir != "pkg/internal/sandbox" {
					t.Errorf("%s looks at %s", file.path, name)
				}
			}
			return true
		})
	}
	for name, found := range asked {
		if !found {
			t.Errorf("nothing uses %s; has it been renamed?", name)
		}
	}
}

package e2e

import (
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

// The layers, from the top. A package imports only from lower ones, and from its own
// directory's tree. Host and guest share only the protocol, which is below both.
var (
	hostLayers = []string{
		"csbx-runtime containerd-shim-csbx-v2",
		"oneshot setup shim",
		"container engine preflight",
		"sandbox hostbundle",
		"plan monitor",
		"checkpoint standin hostsocket copier fileserver",
		"vmm",
		"settings network",
		"profile helper state",
		"bundle configedit disk mirror report egress",
		"failure hostproc kernelfs kube steps stricttoml thread profiles",
		"protocol",
	}
	guestLayers = []string{
		"agent init relay unwinder",
		"service",
		"supervisor",
		"run process mounts inspect",
		"transport hostsync netconf socketrelay",
		"oci events launcher overlay loopdisk share",
		"memlimit crash backtrace sanitizer",
		"cgroup modules balloon clock connlimit tap aslr",
		"proc unwind",
		"protocol",
	}
	// onlyFor keeps higher layers from reaching past the package that owns a matter.
	onlyFor = map[string]string{
		"sandbox": "container", "plan": "container sandbox", "state": "container sandbox",
		"monitor": "sandbox", "hostsocket": "sandbox", "copier": "sandbox", "fileserver": "sandbox monitor",
		"vmm/firecracker": "vmm setup preflight", "vmm/qemu": "vmm",
	}
	// onlyUses keeps the stored format from following the types of others.
	onlyUses = map[string]string{"state": "hostproc egress protocol"}
)

// nameOf returns a package's path below its parent directories, and the first part of that.
func nameOf(dir string) (name, top string) {
	for _, parent := range []string{"cmd/", "pkg/", "guest/", "internal/"} {
		dir = strings.TrimPrefix(dir, parent)
	}
	top, _, _ = strings.Cut(dir, "/")
	return dir, top
}

func lists(list, name string) bool { return slices.Contains(strings.Fields(list), name) }

// imports has, for each directory of the product, the packages of this module that it imports.
func imports(t *testing.T) map[string][]string {
	all := map[string][]string{"profiles": nil}
	for _, top := range []string{"cmd", "guest", "pkg"} {
		fixture.Check(t, fs.WalkDir(os.DirFS("../.."), top, func(name string, _ fs.DirEntry, err error) error {
			if err != nil || !strings.HasSuffix(name, ".go") || strings.HasSuffix(name, "_test.go") || strings.Contains(name, "/testdata/") {
				return err
			}
			file, err := parser.ParseFile(token.NewFileSet(), "../../"+name, nil, parser.ImportsOnly)
			fixture.Check(t, err)
			ours := all[path.Dir(name)]
			for _, spec := range file.Imports {
				if imported, ok := strings.CutPrefix(strings.Trim(spec.Path.Value, `"`), "github.com/csbx/csbx/"); ok {
					ours = append(ours, imported)
				}
			}
			all[path.Dir(name)] = ours
			return nil
		}))
	}
	return all
}

func TestEveryPackageKeepsToItsLayer(t *testing.T) {
	manual, found := fixture.ReadFile(t, "../../docs/internals/architecture.md")+fixture.ReadFile(t, "../../docs/internals/guest.md"), map[string]bool{}
	for dir, imported := range imports(t) {
		layers, inGuest := hostLayers, strings.HasPrefix(dir, "guest/")
		if inGuest {
			layers = guestLayers
		}
		layerOf := func(top string) int { return slices.IndexFunc(layers, func(l string) bool { return lists(l, top) }) }
		_, top := nameOf(dir)
		if found[top] = true; layerOf(top) < 0 || !strings.Contains(manual, top+"`") {
			t.Errorf("%s has no layer, or is not in the manual", dir)
		}
		for _, other := range imported {
			name, otherTop := nameOf(other)
			switch {
			case otherTop != "protocol" && strings.HasPrefix(other, "guest/") != inGuest:
				t.Errorf("%s imports %s, across the VM's boundary", dir, other)
			case otherTop == top:
			case layerOf(otherTop) <= layerOf(top):
				t.Errorf("%s imports %s, which is not below it", dir, other)
			case onlyFor[name] != "" && !lists(onlyFor[name], top), onlyUses[top] != "" && !lists(onlyUses[top], otherTop):
				t.Errorf("%s may not import %s", dir, other)
			}
		}
	}
	for _, name := range strings.Fields(strings.Join(slices.Concat(hostLayers, guestLayers), " ")) {
		if !found[name] {
			t.Errorf("there is no package %s", name)
		}
	}
}

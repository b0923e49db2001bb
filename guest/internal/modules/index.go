package modules

import (
	"errors"
	"io/fs"
	"path"
	"slices"
	"strings"
)

// index is what depmod wrote of a kernel's modules.
type index struct{ aliases, dependencies string }

func readIndex(dir fs.FS) (index, error) {
	aliases, aliasErr := fs.ReadFile(dir, "modules.alias")
	dependencies, dependencyErr := fs.ReadFile(dir, "modules.dep")
	return index{string(aliases), string(dependencies)}, errors.Join(aliasErr, dependencyErr)
}

// canonical spells a name as the kernel does, to which - and _ are the same.
func canonical(name string) string { return strings.ReplaceAll(name, "-", "_") }

// nameOf returns the name of the module in a file.
func nameOf(file string) string {
	name, _, _ := strings.Cut(path.Base(file), ".")
	return canonical(name)
}

// find returns the modules that a name stands for.
func (x index) find(name string) (modules []string) {
	if name = canonical(name); x.files(name) != nil {
		return []string{name}
	}
	// Each line is "alias PATTERN MODULE".
	for line := range strings.Lines(x.aliases) {
		alias, isAlias := strings.CutPrefix(line, "alias ")
		pattern, module, _ := strings.Cut(alias, " ")
		// A hyphen between brackets is a range.
		if !strings.Contains(pattern, "[") {
			pattern = canonical(pattern)
		}
		if matches, _ := path.Match(pattern, name); isAlias && matches {
			modules = append(modules, canonical(strings.TrimSpace(module)))
		}
	}
	return slices.Compact(modules)
}

// files returns the files of a module and of all that it needs, in the order
// in which they load, or nil for an unknown module.
func (x index) files(module string) []string {
	// Each line is "FILE: NEEDED...", with the most basic last.
	for line := range strings.Lines(x.dependencies) {
		if file, needed, _ := strings.Cut(line, ":"); nameOf(file) == module {
			files := append([]string{file}, strings.Fields(needed)...)
			slices.Reverse(files)
			return files
		}
	}
	return nil
}

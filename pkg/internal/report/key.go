package report

import (
	"bufio"
	"crypto/sha256"
	"encoding/json"
	"errors"
	"fmt"
	"io"
	"io/fs"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"time"
)

// ErrAmbiguous is returned for an id that has reports under several state roots.
var ErrAmbiguous = errors.New("more than one report")

const (
	extension = ".jsonl"
	// rootMark cannot be in an id.
	rootMark = "@"
	// draftExtension ends in extension, so that abandoned drafts are pruned too.
	draftExtension = ".draft" + extension
	// maxStem leaves room in a file's name for the root's hash and draftExtension.
	maxStem = 220
)

// Key names a container's journal. An id is unique only within a state root, and
// engines have a root for each of their namespaces.
//
// The journal is ID.jsonl, or ID@HASH.jsonl if another root has that name.
type Key struct {
	// Dir holds the journals of all roots.
	Dir  string
	Root string
	ID   string
}

// stem is how the paths of all journals of the id begin.
func (k Key) stem() (string, error) {
	name := k.ID
	if name == "" || strings.ContainsAny(name, "/\x00"+rootMark) {
		return "", fmt.Errorf("%q is not a container id", name)
	}
	if len(name) > maxStem {
		name = fmt.Sprintf("%x", sha256.Sum256([]byte(name)))
	}
	return k.Dir + "/" + name, nil
}

// paths are the names that a key's journal can have.
type paths struct{ plain, qualified, draft string }

func (k Key) paths() (paths, error) {
	stem, err := k.stem()
	hash := sha256.Sum256([]byte(canonical(k.Root)))
	own := fmt.Sprintf("%s%s%x", stem, rootMark, hash[:8])
	return paths{plain: stem + extension, qualified: own + extension, draft: own + draftExtension}, err
}

// canonical resolves the links in as much of a root's path as still exists.
func canonical(root string) string {
	if resolved, err := filepath.EvalSymlinks(root); err == nil {
		return resolved
	}
	if parent := filepath.Dir(root); parent != root {
		return filepath.Join(canonical(parent), filepath.Base(root))
	}
	return root
}

// rootOf returns the state root that a journal names. The first release named none.
func rootOf(journal *os.File) (string, error) {
	lines := bufio.NewScanner(io.NewSectionReader(journal, 0, 2*maxHeader))
	for range 2 {
		var e entry
		if lines.Scan() && json.Unmarshal(lines.Bytes(), &e) == nil && e.Root != "" {
			return canonical(e.Root), nil
		}
	}
	return "", lines.Err()
}

func rootAt(path string) (string, error) {
	journal, err := os.Open(path)
	if err != nil {
		return "", err
	}
	defer journal.Close()
	return rootOf(journal)
}

// open opens the key's journal. One that names no root counts for any.
func (k Key) open() (*os.File, error) {
	paths, err := k.paths()
	if err != nil {
		return nil, err
	}
	journal, err := os.Open(paths.qualified)
	if !errors.Is(err, fs.ErrNotExist) {
		return journal, err
	}
	if journal, err = os.Open(paths.plain); err != nil {
		return nil, err
	}
	root, err := rootOf(journal)
	if err == nil && root != "" && root != canonical(k.Root) {
		err = fs.ErrNotExist
	}
	if err != nil {
		return nil, errors.Join(err, journal.Close())
	}
	return journal, nil
}

// published lists the journals of the key's id, whatever their roots.
func (k Key) published() (found []string, err error) {
	stem, err := k.stem()
	if err != nil {
		return nil, err
	}
	entries, err := os.ReadDir(k.Dir)
	if errors.Is(err, fs.ErrNotExist) {
		return nil, nil
	}
	for _, entry := range entries {
		path := k.Dir + "/" + entry.Name()
		if path == stem+extension || strings.HasPrefix(path, stem+rootMark) && !strings.HasSuffix(path, draftExtension) {
			found = append(found, path)
		}
	}
	return found, err
}

// roots lists the state roots that have a journal of the key's id, and whose was written last.
func (k Key) roots() (roots []string, latest string, err error) {
	found, err := k.published()
	var written time.Time
	for _, path := range found {
		if root, err := rootAt(path); err != nil && !errors.Is(err, fs.ErrNotExist) {
			return nil, "", err
		} else if info, err := os.Stat(path); err == nil && root != "" {
			if roots = append(roots, root); info.ModTime().After(written) {
				latest, written = root, info.ModTime()
			}
		}
	}
	slices.Sort(roots)
	return slices.Compact(roots), latest, err
}

// InAnyRoot returns the key with the one root that has a report of its id.
// If none has, or its own root's is the latest, the key stays as it is.
func (k Key) InAnyRoot() (Key, error) {
	roots, latest, err := k.roots()
	switch {
	case err != nil:
		return k, fmt.Errorf("find the report of %s: %w", k.ID, err)
	case len(roots) > 1 && latest != canonical(k.Root):
		return k, fmt.Errorf("%w of container %q; choose one with %s", ErrAmbiguous, k.ID, rootFlags(roots))
	case len(roots) == 1:
		k.Root = roots[0]
	}
	return k, nil
}

func (k Key) errNotFound() error {
	if roots, _, _ := k.roots(); len(roots) > 0 { // They are only advice.
		return fmt.Errorf("%w of container %q under %s; there is one with %s", ErrNotFound, k.ID, k.Root, rootFlags(roots))
	}
	return fmt.Errorf("%w of container %q in %s, which keeps the newest %d; give the full id", ErrNotFound, k.ID, k.Dir, keepNewest)
}

func rootFlags(roots []string) string { return "--root " + strings.Join(roots, " or --root ") }

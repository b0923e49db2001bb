package manual

import (
	"errors"
	"fmt"
	"net/url"
	"os"
	"path/filepath"
	"slices"

	"github.com/yuin/goldmark/ast"
)

// CheckLinks names each link of a page that leads to no file, or to no heading.
// It does not follow links to the web.
func CheckLinks(path string) error {
	p, err := readPage(path)
	faults := []error{err}
	for _, link := range find[*ast.Link](p.root) {
		if err := p.resolve(string(link.Destination)); err != nil {
			faults = append(faults, fmt.Errorf("%s: the link to %s: %w", p.place(link), link.Destination, err))
		}
	}
	return errors.Join(faults...)
}

func (p page) resolve(destination string) error {
	link, err := url.Parse(destination)
	if err != nil || link.IsAbs() {
		return err
	}
	if link.Path != "" {
		path := filepath.Join(filepath.Dir(p.path), link.Path)
		if link.Fragment == "" {
			_, err := os.Stat(path)
			return err
		}
		if p, err = readPage(path); err != nil {
			return err
		}
	}
	if !slices.Contains(p.anchors(), link.Fragment) {
		return errors.New("there is no such heading")
	}
	return nil
}

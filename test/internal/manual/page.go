// Package manual reads the pages of the manual, and follows a guide as its reader would.
//
// A guide has three kinds of fenced block:
//
//   - sh: commands. A text block right below holds all that they print, on stdout and
//     stderr, and without one they print nothing. They must succeed, unless they show $?.
//   - text, anywhere else: a message, which the test has to cause.
//   - any other language: a file, whose paragraph says "as `NAME`".
//
// In output and messages, ... stands for any text within a line, or alone for any lines.
package manual

import (
	"bytes"
	"fmt"
	"os"
	"regexp"
	"strings"

	"github.com/yuin/goldmark"
	"github.com/yuin/goldmark/ast"
	"github.com/yuin/goldmark/extension"
	"github.com/yuin/goldmark/text"
)

// page is a Markdown file, parsed as GitHub does.
type page struct {
	path   string
	source []byte
	root   ast.Node
}

func readPage(path string) (page, error) {
	source, err := os.ReadFile(path)
	parser := goldmark.New(goldmark.WithExtensions(extension.Table)).Parser()
	return page{path, source, parser.Parse(text.NewReader(source))}, err
}

// find returns the nodes of one type below a node, in the page's order.
func find[T ast.Node](node ast.Node) (found []T) {
	for child := node.FirstChild(); child != nil; child = child.NextSibling() {
		if match, ok := child.(T); ok {
			found = append(found, match)
		}
		found = append(found, find[T](child)...)
	}
	return found
}

// lines returns the source of a block.
func (p page) lines(block ast.Node) string { return string(block.Lines().Value(p.source)) }

// words returns a node's text without its markup.
func (p page) words(node ast.Node) string {
	var all strings.Builder
	for _, part := range find[*ast.Text](node) {
		all.Write(part.Value(p.source))
	}
	return all.String()
}

// place returns the file and line of a node.
func (p page) place(node ast.Node) string {
	return fmt.Sprintf("%s:%d", p.path, 1+bytes.Count(p.source[:max(0, node.Pos())], []byte("\n")))
}

// language returns that of a fenced block, and nothing for any other node.
func (p page) language(node ast.Node) string {
	if block, ok := node.(*ast.FencedCodeBlock); ok {
		return string(block.Language(p.source))
	}
	return ""
}

var notInAnchor = regexp.MustCompile(`[^\pL\pN_ -]`)

// anchors returns the names that GitHub gives to the headings.
func (p page) anchors() (names []string) {
	seen := map[string]int{}
	for _, heading := range find[*ast.Heading](p.root) {
		name := strings.ReplaceAll(notInAnchor.ReplaceAllString(strings.ToLower(p.words(heading)), ""), " ", "-")
		if seen[name]++; seen[name] > 1 {
			name = fmt.Sprintf("%s-%d", name, seen[name]-1)
		}
		names = append(names, name)
	}
	return names
}

package configedit

import (
	"bytes"
	"fmt"
	"regexp"
	"strings"
)

const (
	blockBegin = "# BEGIN csbx: `csbx-runtime install` rewrites the lines up to END"
	blockEnd   = "# END csbx"
)

var (
	beginLine = regexp.MustCompile(`(?m)^[ \t]*# BEGIN csbx\b`)
	endLine   = regexp.MustCompile(`(?m)^[ \t]*# END csbx\b.*\n?`)
)

// blockFile is a file in which csbx keeps one block of lines, between two comments.
type blockFile struct {
	name          string
	text          []byte
	before, after []byte
}

func findBlock(name string, text []byte) (blockFile, error) {
	f := blockFile{name: name, text: text, before: text}
	body := bytes.TrimPrefix(text, []byte(utf8BOM))
	if begin := beginLine.FindIndex(body); begin != nil {
		start := len(text) - len(body) + begin[0]
		end := endLine.FindIndex(text[start:])
		if end == nil {
			return f, fmt.Errorf("%s: csbx's block has no line %q; add it, or remove the block", place(name, text, start), blockEnd)
		}
		f.before, f.after = text[:start], text[start+end[1]:]
	}
	return f, nil
}

// HasBlock tells whether the file has csbx's block.
func (f blockFile) HasBlock() bool { return len(f.before) < len(f.text) }

func (f blockFile) withBlock(lines string) []byte {
	block := ""
	if lines != "" {
		block = blockBegin + "\n" + lines + blockEnd + "\n"
		if rest := bytes.TrimPrefix(f.before, []byte(utf8BOM)); len(rest) > 0 && !bytes.HasSuffix(rest, []byte("\n")) {
			block = "\n" + block
		}
	}
	return []byte(string(f.before) + strings.ReplaceAll(block, "\n", lineEnd(f.text)) + string(f.after))
}

// WithLines returns the text of the file called name, with lines as csbx's block.
func WithLines(name string, text []byte, lines string) ([]byte, error) {
	file, err := findBlock(name, text)
	return file.withBlock(lines), err
}

// SetLines is [SetBlock] for any other file in which # starts a comment.
func SetLines(path, lines string) (Change, error) {
	change, err := Read(path)
	if err != nil {
		return change, err
	}
	file, err := findBlock(path, change.Old)
	if err == nil && (lines != "" || file.HasBlock()) {
		change.SetText(file.withBlock(lines))
	}
	return change, err
}

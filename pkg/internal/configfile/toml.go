package configfile

import (
	"bytes"
	"fmt"
	"reflect"
	"regexp"
	"slices"
	"strings"

	"github.com/csbx/csbx/pkg/internal/tomlfile"
)

const (
	blockBegin = "# BEGIN csbx: `csbx-runtime install` rewrites the lines up to END"
	blockEnd   = "# END csbx"
)

var (
	beginLine = regexp.MustCompile(`(?m)^[ \t]*# BEGIN csbx\b`)
	endLine   = regexp.MustCompile(`(?m)^[ \t]*# END csbx\b.*\n?`)
)

// TOML is a TOML file in which csbx keeps one block of lines, between two
// comments. Its methods read what is outside of the block, and name a value by
// the keys that lead to it.
type TOML struct {
	name          string
	text          []byte
	before, after []byte
	values        table
}

type table = map[string]any

// ParseTOML checks the text of the file called name.
func ParseTOML(name string, text []byte) (*TOML, error) {
	if err := tomlfile.Decode(name, text, &table{}); err != nil {
		return nil, err
	}
	if lone := regexp.MustCompile(`\r[^\n]`).FindIndex(text); lone != nil {
		return nil, fmt.Errorf("%s: a line ends in a lone carriage return; save the file with Unix line ends", place(name, text, lone[0]))
	}
	t := &TOML{name: name, text: text, before: text, values: table{}}
	body := bytes.TrimPrefix(text, []byte(utf8BOM))
	if begin := beginLine.FindIndex(body); begin != nil {
		start := len(text) - len(body) + begin[0]
		end := endLine.FindIndex(text[start:])
		if end == nil {
			return nil, fmt.Errorf("%s: csbx's block has no line %q; add it, or remove the block", place(name, text, start), blockEnd)
		}
		t.before, t.after = text[:start], text[start+end[1]:]
	}
	return t, tomlfile.Decode(name, slices.Concat(t.before, t.after), &t.values)
}

// HasBlock tells whether the file has csbx's block.
func (t *TOML) HasBlock() bool { return len(t.before) < len(t.text) }

// IsEmpty tells whether the file sets nothing.
func (t *TOML) IsEmpty() bool { return len(t.values) == 0 }

func (t *TOML) get(keys []string) any {
	var value any = t.values
	for _, key := range keys {
		inner, _ := value.(table)
		value = inner[key]
	}
	return value
}

// Has tells whether a key is set.
func (t *TOML) Has(keys ...string) bool { return t.get(keys) != nil }

// Integer returns a whole number, or 0.
func (t *TOML) Integer(keys ...string) int64 {
	value, _ := t.get(keys).(int64)
	return value
}

// String returns a string, or "".
func (t *TOML) String(keys ...string) string {
	value, _ := t.get(keys).(string)
	return value
}

// Strings returns the strings of a list.
func (t *TOML) Strings(keys ...string) (values []string) {
	list, _ := t.get(keys).([]any)
	for _, item := range list {
		if value, ok := item.(string); ok {
			values = append(values, value)
		}
	}
	return values
}

// Place returns name:line:column for a key.
func (t *TOML) Place(key string) string { return tomlfile.Place(t.name, t.text, key) }

// WithBlock returns the file with lines as csbx's block, which is added at the
// end if it is new. No lines remove the block.
func (t *TOML) WithBlock(lines string) ([]byte, error) {
	block := ""
	if lines != "" {
		block = blockBegin + "\n" + lines + blockEnd + "\n"
		if rest := bytes.TrimPrefix(t.before, []byte(utf8BOM)); len(rest) > 0 && !bytes.HasSuffix(rest, []byte("\n")) {
			block = "\n" + block
		}
	}
	text := []byte(string(t.before) + strings.ReplaceAll(block, "\n", lineEnd(t.text)) + string(t.after))
	values := table{}
	if err := tomlfile.Decode("with csbx's lines", text, &values); err != nil {
		return nil, fmt.Errorf("%s cannot take csbx's tables; write its {inline} tables as [tables] (%w)", t.name, err)
	}
	if !holds(values, t.values) {
		return nil, fmt.Errorf("%s: the keys after csbx's block would change their table; move them above it", place(t.name, t.text, len(t.text)-len(t.after)))
	}
	return text, nil
}

// holds tells whether all has every value of part, in the same place.
func holds(all, part table) bool {
	for key, value := range part {
		inner, isTable := value.(table)
		outer, _ := all[key].(table)
		if isTable && !holds(outer, inner) || !isTable && !reflect.DeepEqual(all[key], value) {
			return false
		}
	}
	return true
}

// SetBlock plans to make lines the block of a TOML file. No lines remove the
// block, and with it a file that csbx made and that holds nothing else.
func SetBlock(path, lines string) (Change, error) {
	change, err := Read(path)
	if err != nil {
		return change, err
	}
	file, err := ParseTOML(path, change.Old)
	if err != nil || lines == "" && !file.HasBlock() {
		return change, err
	}
	text, err := file.WithBlock(lines)
	if err != nil {
		return change, err
	}
	if change.New = text; len(text) == 0 && !change.HasBackup() {
		change.New = nil
	}
	return change, nil
}

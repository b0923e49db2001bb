package configedit

import (
	"fmt"
	"maps"
	"reflect"
	"regexp"
	"slices"
	"strconv"
	"strings"

	"github.com/csbx/csbx/pkg/internal/stricttoml"
)

// TOML is a TOML file in which csbx keeps one block of lines, between two
// comments. Its methods read what is outside of the block, and name a value by
// the keys that lead to it.
type TOML struct {
	blockFile
	// values are the operator's, and all has the block's too.
	values, all table
}

type table = map[string]any

// ParseTOML checks the text of the file called name.
func ParseTOML(name string, text []byte) (*TOML, error) {
	t := &TOML{values: table{}, all: table{}}
	err := stricttoml.Decode(name, text, &t.all)
	if err != nil {
		return nil, err
	}
	if lone := regexp.MustCompile(`\r[^\n]`).FindIndex(text); lone != nil {
		return nil, fmt.Errorf("%s: a line ends in a lone carriage return; save the file with Unix line ends", place(name, text, lone[0]))
	}
	if t.blockFile, err = findBlock(name, text); err != nil {
		return nil, err
	}
	return t, stricttoml.Decode(name, slices.Concat(t.before, t.after), &t.values)
}

// Whole returns a view whose methods read csbx's block too.
func (t *TOML) Whole() *TOML { return &TOML{blockFile: t.blockFile, values: t.all, all: t.all} }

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

// Keys returns those of a table, in order.
func (t *TOML) Keys(keys ...string) []string {
	inner, _ := t.get(keys).(table)
	return slices.Sorted(maps.Keys(inner))
}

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
func (t *TOML) Place(key string) string { return stricttoml.Place(t.name, t.text, key) }

// WithBlock returns the file with lines as csbx's block, which is added at the
// end if it is new. No lines remove the block.
func (t *TOML) WithBlock(lines string) ([]byte, error) {
	text := t.withBlock(lines)
	values := table{}
	if err := stricttoml.Decode("with csbx's lines", text, &values); err != nil {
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
	if err == nil {
		change.SetText(text)
	}
	return change, err
}

// A line that [TOML.Override] has written ends in overrideMark. The one that it
// has taken the place of stays above it, as a comment.
const (
	overrideMark = " # set by csbx"
	replacedMark = "# replaced by csbx: "
)

// Override returns the file with a string set in a table of the operator's,
// which the block could not define a second time.
func (t *TOML) Override(value string, keys ...string) ([]byte, error) {
	key, ending := keys[len(keys)-1], strconv.Quote(value)+overrideMark+lineEnd(t.text)
	assignment := regexp.MustCompile(`^[^#]*` + regexp.QuoteMeta(key) + `["']?\s*=\s*`)
	// Each likely line is tried, and the parser says whether it was the right one.
	start := 0
	for line := range strings.Lines(string(t.text)) {
		before, after := t.text[:start], t.text[start+len(line):]
		start += len(line)
		if !strings.HasSuffix(line, "\n") {
			line += lineEnd(t.text)
		}
		switch name := assignment.FindString(line); {
		case name != "":
			line = replacedMark + line + name + ending
		case strings.HasPrefix(strings.TrimSpace(line), "["):
			line += key + " = " + ending
		default:
			continue
		}
		text := slices.Concat(before, []byte(line), after)
		if edited, err := ParseTOML(t.name, text); err == nil && edited.String(keys...) == value {
			return text, nil
		}
	}
	return nil, fmt.Errorf("%s has no line or [table] in which csbx can set %s; set it to %q yourself", t.name, key, value)
}

// Revert undoes [TOML.Override], unless the operator has changed the value since.
func Revert(text []byte, value string) []byte {
	override := regexp.MustCompile(`(?m)^(?:` + replacedMark + `(.*\n))?.*` + regexp.QuoteMeta(strconv.Quote(value)+overrideMark) + `\r?\n`)
	return override.ReplaceAll(text, []byte("$1"))
}

// Package stricttoml reads the TOML files that people write: strictly as to
// keys and values, and leniently as to how an editor saved them.
package stricttoml

import (
	"bytes"
	"encoding/binary"
	"errors"
	"fmt"
	"reflect"
	"regexp"
	"strings"
	"unicode/utf16"

	"github.com/pelletier/go-toml/v2"
)

// Decode fills into from data, the contents of the file called name. Fields
// that the file does not set keep their values. An error is one line, and
// starts with the file and the place.
func Decode[T any](name string, data []byte, into *T) error {
	data = normalize(data)
	err := toml.NewDecoder(bytes.NewReader(data)).DisallowUnknownFields().EnableUnmarshalerInterface().Decode(into)
	if err == nil {
		return nil
	}
	if unknown, ok := errors.AsType[*toml.StrictMissingError](err); ok {
		first := &unknown.Errors[0]
		return located(name, first, explainKey(reflect.TypeFor[T](), first.Key()))
	}
	if malformed, ok := errors.AsType[*toml.DecodeError](err); ok {
		return located(name, malformed, explainValue(data, malformed))
	}
	return fmt.Errorf("%s: %s", name, oneLine(err.Error()))
}

// Place returns "name:line:column" for the last place outside a comment where
// data has word, or name alone. It is for faults that show only after Decode.
func Place(name string, data []byte, word string) string {
	pattern, err := regexp.Compile(`(?:^|[^\w-])(` + regexp.QuoteMeta(word) + `)(?:$|[^\w-])`)
	if err != nil {
		return name
	}
	place := name
	for i, line := range strings.Split(string(normalize(data)), "\n") {
		code, _, _ := strings.Cut(line, "#")
		if match := pattern.FindStringSubmatchIndex(code); match != nil {
			place = fmt.Sprintf("%s:%d:%d", name, i+1, match[2]+1)
		}
	}
	return place
}

// normalize returns text as UTF-8 with no byte-order mark and Unix line ends.
func normalize(text []byte) []byte {
	if rest, ok := bytes.CutPrefix(text, []byte{0xff, 0xfe}); ok {
		text = fromUTF16(rest, binary.LittleEndian)
	} else if rest, ok := bytes.CutPrefix(text, []byte{0xfe, 0xff}); ok {
		text = fromUTF16(rest, binary.BigEndian)
	}
	text = bytes.TrimPrefix(text, []byte("\ufeff"))
	text = bytes.ReplaceAll(text, []byte("\r\n"), []byte("\n"))
	return bytes.ReplaceAll(text, []byte("\r"), []byte("\n"))
}

func fromUTF16(text []byte, order binary.ByteOrder) []byte {
	units := make([]uint16, len(text)/2)
	for i := range units {
		units[i] = order.Uint16(text[2*i:])
	}
	return []byte(string(utf16.Decode(units)))
}

func located(name string, err *toml.DecodeError, explanation string) error {
	line, column := err.Position()
	return fmt.Errorf("%s:%d:%d: %s", name, line, column, oneLine(explanation))
}

func oneLine(message string) string {
	return strings.ReplaceAll(strings.TrimPrefix(message, "toml: "), "\n", `\n`)
}

// wrongType matches the library's account of a value of the wrong type, which
// names Go's types.
var wrongType = regexp.MustCompile(`cannot decode TOML ([a-z ]+) into .* (\S+)$`)

func explainValue(data []byte, err *toml.DecodeError) string {
	// It comes with text pasted from a web page, and looks like a space.
	if line, _ := err.Position(); line > 0 && line <= bytes.Count(data, []byte("\n"))+1 &&
		bytes.Contains(bytes.Split(data, []byte("\n"))[line-1], []byte("\u00a0")) {
		return "this line has a no-break space (U+00A0); type a plain space instead"
	}
	match := wrongType.FindStringSubmatch(err.Error())
	if match == nil {
		return err.Error()
	}
	wanted := "another kind of value"
	switch goType := strings.TrimPrefix(match[2], "*"); {
	case strings.HasPrefix(goType, "[]"):
		wanted = "a list in [brackets]"
	case goType == "bool":
		wanted = "true or false"
	case goType == "string":
		wanted = "text in quotes"
	case strings.HasPrefix(goType, "int"), strings.HasPrefix(goType, "uint"):
		wanted = "a whole number"
	case strings.HasPrefix(goType, "float"):
		wanted = "a number"
	}
	return fmt.Sprintf("expected %s, not this %s", wanted, match[1])
}

// explainKey names the valid key that is nearest to an unknown one. All of
// the file's keys are candidates, since a key is often right but in the wrong
// table.
func explainKey(root reflect.Type, key toml.Key) string {
	typed := strings.Join(key, ".")
	valid := keys(root, "")
	nearest := Nearest(typed, valid)
	for _, candidate := range valid {
		if len(key) > 0 && strings.HasSuffix("."+candidate, "."+key[len(key)-1]) {
			nearest = candidate
			break
		}
	}
	return fmt.Sprintf("unknown key %q; the nearest valid key is %q", typed, nearest)
}

// keys lists the dotted keys that a value of type t accepts.
func keys(t reflect.Type, prefix string) []string {
	for t.Kind() == reflect.Pointer || t.Kind() == reflect.Slice {
		t = t.Elem()
	}
	if t.Kind() != reflect.Struct {
		return nil
	}
	var all []string
	for field := range t.Fields() {
		name, _, _ := strings.Cut(field.Tag.Get("toml"), ",")
		switch {
		case name == "" && field.Anonymous:
			all = append(all, keys(field.Type, prefix)...)
		case name != "" && name != "-":
			all = append(append(all, prefix+name), keys(field.Type, prefix+name+".")...)
		}
	}
	return all
}

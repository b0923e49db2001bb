package configedit

import (
	"bytes"
	"encoding/json"
	"errors"
	"fmt"
	"io"
	"slices"
	"strconv"
	"strings"
	"unicode/utf8"
)

const jsonSpace = " \t\r\n"

// JSON is the text of a JSON object. Its methods name a value by the keys that lead to it.
type JSON struct {
	name string
	bom  []byte
	text []byte
}

// member is where a key and its value are in the text.
type member struct {
	key               string
	start, value, end int
}

// ParseJSON checks the text of the file called name. Blank text is an empty
// object, as it is to dockerd.
func ParseJSON(name string, text []byte) (*JSON, error) {
	rest := bytes.TrimPrefix(text, []byte(utf8BOM))
	j := &JSON{name: name, bom: text[:len(text)-len(rest)], text: rest}
	if len(bytes.Trim(rest, jsonSpace)) == 0 {
		j.text = []byte("{}\n")
	}
	if malformed, ok := errors.AsType[*json.SyntaxError](json.Unmarshal(j.text, new(json.RawMessage))); ok {
		at := max(0, int(malformed.Offset)-1)
		return nil, fmt.Errorf("%s: %s", place(name, j.text, at), explainJSON(j.text, at, malformed))
	}
	return j, j.NeedObject()
}

func explainJSON(text []byte, at int, err *json.SyntaxError) string {
	switch r, _ := utf8.DecodeRune(text[at:]); {
	case isCutShort(text):
	case r == '/' || r == '#':
		return "JSON has no comments; remove this one"
	case (r == '}' || r == ']') && bytes.HasSuffix(bytes.TrimRight(text[:at], jsonSpace), []byte(",")):
		return fmt.Sprintf("JSON allows no comma before %c; remove it", r)
	case r == '\'' || r >= utf8.RuneSelf:
		return fmt.Sprintf("JSON does not allow %#U here; type plain spaces and straight double quotes", r)
	}
	return err.Error()
}

// isCutShort tells whether the text is right as far as it goes.
func isCutShort(text []byte) bool {
	return errors.Is(json.NewDecoder(bytes.NewReader(text)).Decode(new(json.RawMessage)), io.ErrUnexpectedEOF)
}

// NeedObject fails unless a value is absent, null, or an object with no key
// twice. Programs differ on which of two such keys counts.
func (j *JSON) NeedObject(keys ...string) error {
	m, found := j.find(keys)
	if !found || len(keys) > 0 && string(j.text[m.value:m.end]) == "null" {
		return nil
	}
	if j.text[m.value] != '{' {
		return fmt.Errorf("%s: expected an object in {braces}", place(j.name, j.text, m.value))
	}
	seen := map[string]bool{}
	for _, inner := range j.members(m) {
		if seen[inner.key] {
			return fmt.Errorf("%s: the key %q is there twice; keep one", place(j.name, j.text, inner.start), inner.key)
		}
		seen[inner.key] = true
	}
	return nil
}

// members lists what an object holds. The text is valid, so decoding cannot fail.
func (j *JSON) members(object member) (members []member) {
	if j.text[object.value] != '{' {
		return nil
	}
	decoder := json.NewDecoder(bytes.NewReader(j.text[object.value:object.end]))
	offset := func() int { return object.value + int(decoder.InputOffset()) }
	for _, _ = decoder.Token(); decoder.More(); {
		start := offset() + bytes.IndexByte(j.text[offset():], '"')
		key, _ := decoder.Token()
		var value json.RawMessage
		_ = decoder.Decode(&value)
		members = append(members, member{key: key.(string), start: start, value: offset() - len(value), end: offset()})
	}
	return members
}

func (j *JSON) find(keys []string) (member, bool) {
	start := len(j.text) - len(bytes.TrimLeft(j.text, jsonSpace))
	m := member{start: start, value: start, end: len(bytes.TrimRight(j.text, jsonSpace))}
	for _, key := range keys {
		members := j.members(m)
		i := slices.IndexFunc(members, func(m member) bool { return m.key == key })
		if i < 0 {
			return member{}, false
		}
		m = members[i]
	}
	return m, true
}

// Text returns the file with the edits so far.
func (j *JSON) Text() []byte { return slices.Concat(j.bom, j.text) }

// Get returns the text of a value, or nil.
func (j *JSON) Get(keys ...string) []byte {
	if m, found := j.find(keys); found {
		return j.text[m.value:m.end]
	}
	return nil
}

// Place returns name:line:column for a key.
func (j *JSON) Place(keys ...string) string {
	m, _ := j.find(keys)
	return place(j.name, j.text, m.start)
}

// IsEmpty tells whether a value is there and has no members.
func (j *JSON) IsEmpty(keys ...string) bool {
	m, found := j.find(keys)
	return found && len(j.members(m)) == 0
}

func (j *JSON) splice(start, end int, with string) {
	j.text = slices.Concat(j.text[:start], []byte(with), j.text[end:])
}

// spaceBefore returns the white space that ends at an offset.
func (j *JSON) spaceBefore(offset int) string {
	return string(j.text[len(bytes.TrimRight(j.text[:offset], jsonSpace)):offset])
}

// Set stores a value, and makes the objects above it. A new member is laid out
// like its neighbours.
func (j *JSON) Set(value []byte, keys ...string) {
	if m, found := j.find(keys); found {
		j.splice(m.value, m.end, string(value))
		return
	}
	above, key := keys[:len(keys)-1], keys[len(keys)-1]
	if !bytes.HasPrefix(j.Get(above...), []byte("{")) {
		j.Set([]byte("{}"), above...)
	}
	object, _ := j.find(above)
	text := strconv.Quote(key) + ": " + string(value)
	if members := j.members(object); len(members) > 0 {
		last := members[len(members)-1]
		j.splice(last.end, last.end, ","+j.spaceBefore(last.start)+text)
		return
	}
	step := "  "
	if top, _ := j.find(nil); len(above) > 0 {
		space := j.spaceBefore(j.members(top)[0].start)
		if !strings.Contains(space, "\n") {
			j.splice(object.value, object.end, "{"+text+"}")
			return
		}
		step = space[strings.LastIndexByte(space, '\n')+1:]
	}
	margin := lineEnd(j.text) + strings.Repeat(step, len(above))
	j.splice(object.value, object.end, "{"+margin+step+text+margin+"}")
}

// Delete removes a member, and so undoes the [JSON.Set] that added it.
func (j *JSON) Delete(keys ...string) {
	m, found := j.find(keys)
	if !found {
		return
	}
	object, _ := j.find(keys[:len(keys)-1])
	members := j.members(object)
	switch i := slices.Index(members, m); {
	case i > 0:
		j.splice(members[i-1].end, m.end, "")
	case len(members) > 1:
		j.splice(m.start, members[1].start, "")
	default:
		j.splice(object.value, object.end, "{}")
	}
}

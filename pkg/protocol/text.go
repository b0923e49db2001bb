package protocol

import (
	"encoding/json"
	"strconv"
	"strings"
	"unicode/utf8"
)

// maxErrorLength bounds the guest's explanation of a failed call.
const maxErrorLength = 2048

// The bounds on [Warnings].
const (
	MaxWarnings      = 16
	MaxWarningLength = 1024
)

// Warnings is what libcontainer warned of while it started a process.
type Warnings struct {
	Lines []string `json:"warnings,omitempty"`
}

// UnmarshalJSON leaves only lines that are safe to log.
func (w *Warnings) UnmarshalJSON(data []byte) error {
	type plain Warnings
	var sent plain
	if err := json.Unmarshal(data, &sent); err != nil {
		return err
	}
	w.Lines = nil
	for _, line := range sent.Lines[:min(len(sent.Lines), MaxWarnings)] {
		w.Lines = append(w.Lines, Printable(line, MaxWarningLength))
	}
	return nil
}

// Printable makes text from the guest safe for a log or a terminal: one line,
// from at most limit bytes of it, with all that does not print escaped.
func Printable(text string, limit int) string {
	ellipsis := ""
	if len(text) > limit {
		text, ellipsis = text[:limit], "..."
	}
	var out strings.Builder
	for text != "" {
		r, size := utf8.DecodeRuneInString(text)
		if r != utf8.RuneError && strconv.IsPrint(r) {
			out.WriteRune(r)
		} else {
			quoted := strconv.QuoteToASCII(text[:size])
			out.WriteString(quoted[1 : len(quoted)-1])
		}
		text = text[size:]
	}
	return out.String() + ellipsis
}

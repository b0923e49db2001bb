package protocol

import (
	"strconv"
	"strings"
	"unicode/utf8"
)

// maxErrorLength bounds the guest's explanation of a failed call.
const maxErrorLength = 2048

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

package sanitizer

import (
	"strconv"
	"strings"

	"github.com/csbx/csbx/guest/internal/unwind"
)

// parseFrame reads a line of a sanitizer's stack, and tells whether it is the innermost:
//
//	#0 0x55f2 in poke /src/a.c:15:50
//	#1 0x55a9  (/src/a.out+0xcc183) (BuildId: 5a00)
//	#2 count /src/a.c:13 (a.out+0x1230)
func parseFrame(line string) (frame unwind.PrintedFrame, first, ok bool) {
	line, ok = strings.CutPrefix(line, "    #")
	number, line, _ := strings.Cut(line, " ")
	if _, err := strconv.Atoi(number); err != nil || !ok {
		return frame, false, false
	}
	line, _, _ = strings.Cut(line, " (BuildId: ")
	if strings.HasPrefix(line, "0x") {
		_, line, _ = strings.Cut(line, " ")
		line = strings.TrimPrefix(line, "in ")
	}
	line = strings.TrimSuffix(line, "(<unknown module>)")
	if before, inside, ok := cutBrackets(line); ok {
		module, digits := cutLast(inside, "+0x")
		if offset, err := strconv.ParseUint(digits, 16, 64); err == nil {
			line, frame.Module, frame.Offset = before, module, offset
		}
	}
	// The name of a C++ function has spaces, and so may a path.
	function, place, isAbsolute := strings.Cut(strings.TrimSpace(line), " /")
	if place = "/" + place; !isAbsolute {
		if function, place = cutLast(function, " "); !strings.Contains(place, ".") && place != "<null>" {
			function, place = strings.TrimSpace(line), ""
		}
	}
	if function != "<null>" {
		frame.Function = function
	}
	if place != "<null>" {
		frame.File, frame.Line, _ = parsePlace(place)
	}
	return frame, number == "0", true
}

// parseValgrindFrame does the same for these:
//
//	at 0x1091D8: poke (a.c:15)
//	by 0x48A0C1: ??? (in /usr/lib/libz.so.1)
func parseValgrindFrame(line string) (frame unwind.PrintedFrame, first, ok bool) {
	first = strings.HasPrefix(line, "   at 0x")
	if !first && !strings.HasPrefix(line, "   by 0x") {
		return frame, false, false
	}
	_, line, _ = strings.Cut(line, ": ")
	function, place, _ := cutBrackets(line)
	if function != "???" {
		frame.Function = function
	}
	if module, ok := strings.CutPrefix(place, "in "); ok {
		frame.Module = module
	} else {
		frame.File, frame.Line, _ = parsePlace(place)
	}
	return frame, first, true
}

// cutBrackets splits "before (inside)".
func cutBrackets(text string) (before, inside string, ok bool) {
	if before, inside = cutLast(text, " ("); !strings.HasSuffix(inside, ")") {
		return text, "", false
	}
	return before, inside[:len(inside)-1], true
}

// cutLast returns all of the text as before, if it lacks the separator.
func cutLast(text, separator string) (before, after string) {
	if i := strings.LastIndex(text, separator); i >= 0 {
		return text[:i], text[i+len(separator):]
	}
	return text, ""
}

// parsePlace reads FILE[:LINE[:COLUMN]].
func parsePlace(place string) (file string, line, column int) {
	for range 2 {
		before, digits := cutLast(place, ":")
		number, err := strconv.Atoi(digits)
		if err != nil {
			break
		}
		place, line, column = before, number, line
	}
	return place, line, column
}

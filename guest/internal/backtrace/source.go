package backtrace

import (
	"debug/dwarf"
	"errors"
	"io"
	"path"
	"slices"
	"strings"

	"github.com/csbx/csbx/guest/internal/unwind"
)

// maxOrigins bounds a chain of entries that take their names from each other.
const maxOrigins = 4

// sourceAt returns the frames that DWARF has for an address, innermost first.
func (m *module) sourceAt(address uint64) ([]unwind.Frame, error) {
	if m.source == nil {
		return nil, nil
	}
	entries := m.source.Reader()
	unit, err := entries.SeekPC(address)
	if errors.Is(err, dwarf.ErrUnknownPC) {
		return nil, nil
	} else if err != nil {
		return nil, err
	}
	lines, err := m.source.LineReader(unit)
	if err != nil || lines == nil {
		return nil, err
	}
	place, err := lineAt(lines, address)
	if err != nil {
		return nil, err
	}
	functions, err := m.functionsAt(entries, unit, address)
	if err != nil {
		return nil, err
	}
	if len(functions) == 0 {
		// Assembly has lines and no functions.
		functions = []*dwarf.Entry{{}}
	}

	var frames []unwind.Frame
	for _, function := range slices.Backward(functions) {
		frame := unwind.Frame{Function: m.nameOf(function)}
		if place.File != nil {
			frame.File, frame.Line = fileName(unit, place.File), place.Line
			frame.Library = libraryOfSource(fullName(unit, place.File))
		}
		frames = append(frames, frame)

		line, _ := function.Val(dwarf.AttrCallLine).(int64)
		place = dwarf.LineEntry{Line: int(line)}
		if file, ok := function.Val(dwarf.AttrCallFile).(int64); ok && uint64(file) < uint64(len(lines.Files())) {
			place.File = lines.Files()[file]
		}
	}
	return frames, nil
}

// lineAt returns the row of an address, or one with no file. LineReader.SeekPC
// would take the sequences for sorted, which at -O2 they are not.
func lineAt(lines *dwarf.LineReader, address uint64) (dwarf.LineEntry, error) {
	previous := dwarf.LineEntry{EndSequence: true}
	for {
		var row dwarf.LineEntry
		if err := lines.Next(&row); errors.Is(err, io.EOF) {
			return dwarf.LineEntry{}, nil
		} else if err != nil {
			return dwarf.LineEntry{}, err
		}
		if !previous.EndSequence && previous.Address <= address && address < row.Address {
			return previous, nil
		}
		// Code that was merged from several lines has none. The last is close.
		if row.Line == 0 && !previous.EndSequence {
			row.File, row.Line = previous.File, previous.Line
		}
		previous = row
	}
}

// fileName is relative to where the compiler ran, if the file is below that.
func fileName(unit *dwarf.Entry, file *dwarf.LineFile) string {
	dir, _ := unit.Val(dwarf.AttrCompDir).(string)
	return strings.TrimPrefix(path.Clean(file.Name), strings.TrimSuffix(path.Clean(dir), "/")+"/")
}

// fullName starts with the directory where the compiler ran, if the file's own name does not.
func fullName(unit *dwarf.Entry, file *dwarf.LineFile) string {
	dir, _ := unit.Val(dwarf.AttrCompDir).(string)
	if path.IsAbs(file.Name) {
		dir = ""
	}
	return path.Join(dir, file.Name)
}

// functionsAt returns the function of a unit that has the address, and then
// those inlined there. entries is at the unit's first child.
func (m *module) functionsAt(entries *dwarf.Reader, unit *dwarf.Entry, address uint64) (functions []*dwarf.Entry, err error) {
	for depth, open := 1, unit.Children; open && depth > 0; {
		entry, err := entries.Next()
		if err != nil || entry == nil {
			return functions, err
		}
		switch entry.Tag {
		case 0:
			depth--
			continue
		case dwarf.TagSubprogram, dwarf.TagInlinedSubroutine:
			ranges, err := m.source.Ranges(entry)
			if err != nil {
				return nil, err
			}
			if !slices.ContainsFunc(ranges, func(r [2]uint64) bool { return r[0] <= address && address < r[1] }) {
				entries.SkipChildren()
				continue
			}
			// From here on, only what is inside it is of interest.
			functions, depth, open = append(functions, entry), 0, entry.Children
		case dwarf.TagLexDwarfBlock, dwarf.TagNamespace:
		default:
			entries.SkipChildren()
			continue
		}
		if entry.Children {
			depth++
		}
	}
	return functions, nil
}

func (m *module) nameOf(function *dwarf.Entry) string {
	for range maxOrigins {
		if name, ok := function.Val(dwarf.AttrName).(string); ok {
			return name
		}
		origin, ok := function.Val(dwarf.AttrAbstractOrigin).(dwarf.Offset)
		if !ok {
			if origin, ok = function.Val(dwarf.AttrSpecification).(dwarf.Offset); !ok {
				break
			}
		}
		entries := m.source.Reader()
		entries.Seek(origin)
		if function, _ = entries.Next(); function == nil {
			break
		}
	}
	return ""
}

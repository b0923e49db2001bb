package tomlfile

import (
	"bytes"
	"encoding"
	"fmt"
	"math"
	"regexp"
	"strconv"
	"strings"
	"time"

	"github.com/pelletier/go-toml/v2/unstable"
)

// Size is a number of bytes. As in Docker, every unit is a power of 1024:
// 512m, 512M, 512MB and 512MiB are the same.
type Size int64

var sizeSyntax = regexp.MustCompile(`^(\d+(?:_\d+)*(?:\.\d+)?) *(?:([kmgt])i?)?b?$`)

// UnmarshalText reads a size with or without a unit.
func (s *Size) UnmarshalText(text []byte) error {
	match := sizeSyntax.FindStringSubmatch(strings.ToLower(strings.TrimSpace(string(text))))
	if match == nil {
		return fmt.Errorf("%q is not a size; write one like \"512MiB\" or \"2g\"", text)
	}
	size, err := strconv.ParseFloat(strings.ReplaceAll(match[1], "_", ""), 64)
	if match[2] != "" {
		size = math.Ldexp(size, 10*(1+strings.Index("kmgt", match[2])))
	} else if size != math.Trunc(size) {
		return fmt.Errorf("the size %q needs a unit, such as MiB or GiB", text)
	}
	if err != nil || size > 1<<53 {
		return fmt.Errorf("the size %q is too large", text)
	}
	*s = Size(size)
	return nil
}

// UnmarshalTOML reads a size from a TOML string or number.
func (s *Size) UnmarshalTOML(raw []byte) error { return Scalar(raw, s) }

// String gives the size in the largest unit that divides it.
func (s Size) String() string {
	unit := "B"
	for _, larger := range []string{"KiB", "MiB", "GiB", "TiB"} {
		if s == 0 || s%1024 != 0 {
			break
		}
		s, unit = s/1024, larger
	}
	return strconv.FormatInt(int64(s), 10) + unit
}

// Duration is a length of time, such as 90s or 1h30m. A bare number counts
// seconds.
type Duration time.Duration

// UnmarshalText reads a duration with or without a unit.
func (d *Duration) UnmarshalText(text []byte) error {
	compact := strings.ToLower(strings.ReplaceAll(string(text), " ", ""))
	if strings.Trim(compact, "0123456789.") == "" {
		compact += "s"
	}
	duration, err := time.ParseDuration(strings.Replace(compact, "min", "m", 1))
	if err != nil || duration < 0 {
		return fmt.Errorf("%q is not a length of time; write one like \"30s\" or \"10m\"", text)
	}
	*d = Duration(duration)
	return nil
}

// UnmarshalTOML reads a duration from a TOML string or number.
func (d *Duration) UnmarshalTOML(raw []byte) error { return Scalar(raw, d) }

// String gives the duration as the time package does.
func (d Duration) String() string { return time.Duration(d).String() }

// Scalar implements UnmarshalTOML for a type that reads text. Left to itself,
// the decoder stores a bare number in any integer type unchecked, so that 30
// would be 30 nanoseconds.
func Scalar(raw []byte, into encoding.TextUnmarshaler) error {
	if err := into.UnmarshalText(bytes.Trim(raw, `"'`)); err != nil {
		return unstable.NewParserError(raw, "%s", err)
	}
	return nil
}

package stricttoml

import (
	"bytes"
	"encoding"
	"time"

	"github.com/pelletier/go-toml/v2/unstable"

	"github.com/csbx/csbx/pkg/protocol/units"
)

// Size is a number of bytes. As in Docker, every unit is a power of 1024:
// 512m, 512M, 512MB and 512MiB are the same.
type Size int64

// UnmarshalText reads a size with or without a unit.
func (s *Size) UnmarshalText(text []byte) error {
	size, err := units.ParseSize(string(text))
	if err == nil {
		*s = Size(size)
	}
	return err
}

// UnmarshalTOML reads a size from a TOML string or number.
func (s *Size) UnmarshalTOML(raw []byte) error { return Scalar(raw, s) }

// String gives the size in the largest unit that divides it.
func (s Size) String() string { return units.FormatSize(int64(s)) }

// Duration is a length of time, such as 90s or 1h30m. A bare number counts
// seconds.
type Duration time.Duration

// UnmarshalText reads a duration with or without a unit.
func (d *Duration) UnmarshalText(text []byte) error {
	duration, err := units.ParseDuration(string(text))
	if err == nil {
		*d = Duration(duration)
	}
	return err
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

// Package units reads sizes and lengths of time as people write them. Files and
// flags on the host and /.csbx/run in the guest all spell them this way.
package units

import (
	"fmt"
	"math"
	"regexp"
	"strconv"
	"strings"
	"sync"
	"time"
)

// sizeSyntax is compiled on first use, because the agent starts anew in each container.
var sizeSyntax = sync.OnceValue(func() *regexp.Regexp {
	return regexp.MustCompile(`^(\d+(?:_\d+)*(?:\.\d+)?) *(?:([kmgt])i?)?b?$`)
})

// ParseSize reads a number of bytes. As in Docker, every unit is a power of
// 1024: 512m, 512M, 512MB and 512MiB are the same.
func ParseSize(text string) (int64, error) {
	match := sizeSyntax().FindStringSubmatch(strings.ToLower(strings.TrimSpace(text)))
	if match == nil {
		return 0, fmt.Errorf("%q is not a size; write one like \"512MiB\" or \"2g\"", text)
	}
	size, err := strconv.ParseFloat(strings.ReplaceAll(match[1], "_", ""), 64)
	if match[2] != "" {
		size = math.Ldexp(size, 10*(1+strings.Index("kmgt", match[2])))
	} else if size != math.Trunc(size) {
		return 0, fmt.Errorf("the size %q needs a unit, such as MiB or GiB", text)
	}
	if err != nil || size > 1<<53 {
		return 0, fmt.Errorf("the size %q is too large", text)
	}
	return int64(size), nil
}

// FormatSize gives a size in the largest unit that divides it.
func FormatSize(size int64) string {
	unit := "B"
	for _, larger := range []string{"KiB", "MiB", "GiB", "TiB"} {
		if size == 0 || size%1024 != 0 {
			break
		}
		size, unit = size/1024, larger
	}
	return strconv.FormatInt(size, 10) + unit
}

// ParseDuration reads a length of time, such as 250ms or 1h30m. A bare number
// counts seconds.
func ParseDuration(text string) (time.Duration, error) {
	compact := strings.ToLower(strings.ReplaceAll(text, " ", ""))
	if strings.Trim(compact, "0123456789.") == "" {
		compact += "s"
	}
	duration, err := time.ParseDuration(strings.Replace(compact, "min", "m", 1))
	if err != nil || duration < 0 {
		return 0, fmt.Errorf("%q is not a length of time; write one like \"30s\" or \"10m\"", text)
	}
	return duration, nil
}

package memlimit

import (
	"os"
	"path/filepath"
	"testing"

	"github.com/csbx/csbx/pkg/protocol"
	"github.com/csbx/csbx/test/unit"
)

const mib = 1 << 20

func TestMarks(t *testing.T) {
	for name, c := range map[string]struct {
		least, most, room, reserve, inUse int64
		cpus                              int
		high, max                         int64
		short, shortIfPressed             bool
	}{
		"a limit":                      {least: 512, room: 900, reserve: 9000, max: 900},
		"a raised limit":               {least: 1024, room: 900, reserve: 9000, max: 900, short: true, shortIfPressed: true},
		"limits beyond the VM":         {least: 1024, room: 900, max: 900},
		"no limit, idle or reading":    {most: 9000, room: 1800, reserve: 9000, inUse: 10, high: 1280, max: 1800},
		"at the mark":                  {most: 9000, room: 1800, reserve: 9000, inUse: 1280, high: 1208, max: 1800, shortIfPressed: true},
		"grown":                        {most: 9000, room: 3816, reserve: 7000, inUse: 1280, high: 2368, max: 3816},
		"freed again":                  {most: 9000, room: 3816, reserve: 7000, inUse: 10, high: 1280, max: 3816},
		"many CPUs, idle":              {most: 9000, room: 1800, reserve: 9000, cpus: 32, high: 256, max: 1800, shortIfPressed: true},
		"near max_memory":              {most: 3000, room: 3816, reserve: 7000, inUse: 2000, max: 3000},
		"max_memory, with little used": {most: 3000, room: 3816, reserve: 7000, high: 1280, max: 3000},
		"near the end of the VM":       {most: 9000, room: 3816, inUse: 3000, max: 3816},
		"a small default_memory":       {most: 130, room: 500, reserve: 9000, max: 130},
		"beside a small limit":         {least: 64, most: 9000, room: 300, reserve: 9000, high: 150, max: 300, shortIfPressed: true},
	} {
		b := budget{
			wanted: protocol.Memory{Least: c.least * mib, Most: c.most * mib},
			room:   c.room * mib, reserve: c.reserve * mib, inUse: c.inUse * mib, cpus: max(c.cpus, 2),
		}
		if got := b.marks(); got != (marks{c.high * mib, c.max * mib}) || b.isShort(false) != c.short || b.isShort(true) != c.shortIfPressed {
			t.Errorf("%s: high %d, max %d, short %v, if pressed %v", name, got.high/mib, got.max/mib, b.isShort(false), b.isShort(true))
		}
	}
}

// A job that is held at a mark which cannot move would crawl for ever.
func TestAJobAtTheMarkAlwaysGetsFurther(t *testing.T) {
	for _, most := range []int64{100, 1300, 1800, 2900, 24000, 1 << 20} {
		for _, cpus := range []int{1, 32} {
			for _, pages := range []int64{0, 1, 30, 1000} {
				b := budget{wanted: protocol.Memory{Most: most * mib}, room: 400 * mib, reserve: pages * pageYield, cpus: cpus}
				for b.inUse = b.marks().high; b.marks().high != 0; b.inUse = b.marks().high {
					for b.isShort(true) {
						b.room, b.reserve = b.room+pageYield, b.reserve-pageYield
					}
					if got := b.marks(); got.max > b.room || got.high != 0 && got.high <= b.inUse {
						t.Fatalf("%+v is stuck at %+v", b, got)
					}
				}
				if want := min(most*mib, 400*mib+pages*pageYield); b.marks().max != want {
					t.Errorf("%+v ends at %d, not %d", b, b.marks().max, want)
				}
			}
		}
	}
}

func TestIdleCache(t *testing.T) {
	for stat, want := range map[string]int64{
		"": 0,
		"anon 900\nactive_file 100\ninactive_file 20\nslab_reclaimable 3\n": 123,
		"active_file 100\nfile_mapped 70\n":                                 30,
		"active_file 100\nfile_mapped 510\nshmem 500\n":                     90,
	} {
		if got := idleCache(stat); got != want {
			t.Errorf("%q: got %d, want %d", stat, got, want)
		}
	}
}

func TestContainersWithLimitsGetNoMoreThanThose(t *testing.T) {
	b := budget{room: 800 * mib, reserve: 9000 * mib, inUse: 100 * mib, cpus: 2}
	for _, step := range []struct {
		name             string
		least, most, max int64
	}{
		{"an empty pod", 0, 0, 800},
		{"a limit", 256, 0, 288},
		{"a lower one", 64, 0, 288},
		{"one with none", 256, 700, 700},
		{"after it", 256, 0, 388},
		{"beyond the room", 900, 0, 800},
	} {
		b.want(protocol.Memory{Least: step.least * mib, Most: step.most * mib})
		if got := b.marks(); got != (marks{max: step.max * mib}) {
			t.Errorf("%s: high %d, max %d", step.name, got.high/mib, got.max/mib)
		}
	}
}

func TestProtected(t *testing.T) {
	dir := t.TempDir()
	for child, least := range map[string]string{"none": "0\n", "some": "3\n", "more": "5000\n", "all": "max\n"} {
		unit.Check(t, os.Mkdir(filepath.Join(dir, child), 0o700),
			os.WriteFile(filepath.Join(dir, child, "memory.min"), []byte(least), 0o600),
			os.WriteFile(filepath.Join(dir, child, "memory.current"), []byte("100\n"), 0o600))
	}
	if got := protected(dir); got != 203 {
		t.Errorf("got %d", got)
	}
}

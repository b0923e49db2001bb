package saved

import (
	"encoding/json"
	"errors"
	"fmt"
	"io"
	"strings"
	"testing"

	"golang.org/x/sys/unix"
)

// firstForm is a table as 0.2.0 writes it, with one name.
func firstForm(name string, node int) io.Reader {
	encoded, _ := json.Marshal([]byte(name))
	return strings.NewReader(fmt.Sprintf(`{"exports":[{"id":1,"mounts":{"w":"/w"},"handles":[{"id":4,"node":3,"writable":true}],"nodes":[
		{"id":2,"kind":16384,"entries":[{"name":%s,"node":%d}]},{"id":3,"kind":32768,"lookups":1}]}]}`, encoded, node))
}

func TestTheFirstFormIsUpgraded(t *testing.T) {
	table, err := Read(firstForm("\xff", 3))
	if err != nil {
		t.Fatal(err)
	}
	e := table.Exports[0]
	if e.Revision != FirstRevision || fmt.Sprint(e.Trees) != "[{1 map[w:/w] [top] 2}]" || e.Handles[0].Flags != unix.O_RDWR {
		t.Errorf("got %+v", e)
	}
}

func TestATableCannotLeadOutOfItsExport(t *testing.T) {
	for name, node := range map[string]int{"..": 3, "a/../..": 3, "": 3, "a\x00b": 3, "dangling": 9} {
		if _, err := Read(firstForm(name, node)); !errors.Is(err, ErrDamaged) {
			t.Errorf("%q gave %v", name, err)
		}
	}
}

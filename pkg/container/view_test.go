package container

import (
	"fmt"
	"testing"

	"github.com/csbx/csbx/pkg/protocol"
)

func TestTheGuestsViewIsSortedAndStaysText(t *testing.T) {
	processes, err := processesOf([]protocol.GuestProcess{{PID: 9, State: "\x1b[2J", Command: []byte("a\x00b\n\x9b")}, {PID: 1, State: "S", Command: []byte("init")}})
	if got, want := fmt.Sprint(processes, err), `[{1 0 0 S 0 0 [init]} {9 0 0 \x1b... 0 0 [a b\n\x9b]}] <nil>`; got != want {
		t.Errorf("got %s, want %s", got, want)
	}
	differences, err := differencesOf([]protocol.Difference{{Kind: "A", Path: []byte("/work/x\nD /y")}, {Kind: "D", Path: []byte("/a")}})
	if got, want := fmt.Sprint(differences, err), `[{D /a} {A /work/x\nD /y}] <nil>`; got != want {
		t.Errorf("got %s, want %s", got, want)
	}
	for _, bad := range []protocol.Difference{{Kind: "\x1b", Path: []byte("/a")}, {Kind: "A", Path: []byte("a")}} {
		if _, err := differencesOf([]protocol.Difference{bad}); err == nil {
			t.Errorf("%q passed", bad)
		}
	}
}

package vmm

import (
	"bytes"
	"os"
	"path/filepath"
	"slices"
	"testing"

	"github.com/csbx/csbx/test/unit"
)

func TestDiggingHolesChangesNoByte(t *testing.T) {
	path, content := filepath.Join(t.TempDir(), "memory"), make([]byte, 6*holeSize+1)
	content[holeSize-1], content[3*holeSize], content[6*holeSize] = 1, 2, 3
	unit.Check(t, os.WriteFile(path, content, 0o600))
	file, err := os.Open(path)
	unit.Check(t, err)
	defer file.Close()
	if runs, err := zeroRuns(file); err != nil || !slices.Equal(runs, []Extent{{holeSize, 3 * holeSize}, {4 * holeSize, 6 * holeSize}}) {
		t.Errorf("the zeros are at %v (%v)", runs, err)
	}
	unit.Check(t, DigHoles(path))
	if got, err := os.ReadFile(path); err != nil || !bytes.Equal(got, content) {
		t.Errorf("the file has changed (%v)", err)
	}
	if runs, err := zeroRuns(file); err != nil || len(runs) > 0 {
		t.Errorf("zeros are left at %v (%v)", runs, err)
	}
}

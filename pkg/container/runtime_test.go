package container

import (
	"errors"
	"os"
	"path/filepath"
	"strings"
	"testing"
)

func TestStateOfALaterFormatIsLeftAlone(t *testing.T) {
	const remedy = "use the newer csbx that made it"
	root := t.TempDir()
	dir := filepath.Join(root, "job")
	runtime, err := NewRuntime(Options{Root: root})
	if err := errors.Join(err, os.Mkdir(dir, 0o700), os.WriteFile(filepath.Join(dir, "state.json"), []byte(`{"format":3,"id":"job"}`), 0o600)); err != nil {
		t.Fatal(err)
	}
	if err := runtime.Delete(t.Context(), "job", true); err == nil || !strings.Contains(err.Error(), remedy) {
		t.Errorf("delete --force gave %v", err)
	}
	if _, err := runtime.Load("job"); err == nil || !strings.Contains(err.Error(), remedy) {
		t.Errorf("afterwards, loading gives %v", err)
	}
}

// This test's program never calls RunHelper, so a stand-in would run the tests again.
func TestAProgramWithoutRunHelperIsNotRunAgain(t *testing.T) {
	runtime, err := NewRuntime(Options{Root: t.TempDir()})
	if err != nil {
		t.Fatal(err)
	}
	if _, _, err := runtime.Create(t.Context(), "job", CreateOptions{}); err == nil || !strings.Contains(err.Error(), "RunHelper") {
		t.Errorf("got %v", err)
	}
}

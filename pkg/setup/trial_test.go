package setup

import (
	"os"
	"path/filepath"
	"testing"

	"github.com/csbx/csbx/pkg/internal/settings"
)

func TestAWarmStartThatBootsIsAWarning(t *testing.T) {
	if os.Geteuid() != 0 {
		t.Skip("the trial's bundle has mounts, which take root")
	}
	runtime := filepath.Join(t.TempDir(), "runtime")
	if err := os.WriteFile(runtime, []byte(`#!/bin/sh
echo '{"level": "warning", "msg": "booting afresh"}' >&2`), 0o755); err != nil {
		t.Fatal(err)
	}
	got := trial{runtime: runtime, settings: &settings.Settings{DataDir: t.TempDir()}}.warmStart(t.Context(), "warm start")
	if got.Status != Warning || got.Detail != "booting afresh" {
		t.Errorf("got %+v", got)
	}
}

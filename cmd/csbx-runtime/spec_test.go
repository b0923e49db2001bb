package main

import (
	"os"
	"testing"
)

func TestSpecReplacesOnlyTheEmptyFileThatAKillLeaves(t *testing.T) {
	dir := t.TempDir()
	if err := os.WriteFile(dir+"/config.json", nil, 0o600); err != nil {
		t.Fatal(err)
	}
	args := []string{"csbx-runtime", "spec", "--bundle", dir}
	if first, second := newApp().Run(args), newApp().Run(args); first != nil || second == nil {
		t.Errorf("over an empty file: %v; over a spec: %v", first, second)
	}
}

package security

import (
	"errors"
	"os"
	"path/filepath"
	"strings"
	"testing"

	"github.com/opencontainers/runtime-spec/specs-go"
	"golang.org/x/sys/unix"

	"github.com/csbx/csbx/test/internal/fixture"
)

func smallDisk(t *testing.T, size string) string {
	return fixture.Mount(t, t.TempDir(), "tmpfs", "size="+size)
}

func fill(t *testing.T, disk string) {
	t.Helper()
	if err := os.WriteFile(filepath.Join(disk, "@filler"), make([]byte, 2<<20), 0o600); !errors.Is(err, unix.ENOSPC) {
		t.Fatalf("fill %s: %v", disk, err)
	}
}

func TestAFullDiskFailsCreate(t *testing.T) {
	for name, use := range map[string]func(*fixture.Bundle, string){
		"data folder": func(b *fixture.Bundle, disk string) { b.Env = append(b.Env, "CSBX_DATA_DIR="+disk) },
		"state root":  func(b *fixture.Bundle, disk string) { b.StateRoot = disk },
	} {
		t.Run(name, func(t *testing.T) {
			disk, b := smallDisk(t, "64k"), shell(t, "true")
			use(b, disk)
			fill(t, disk)
			expectClean := watchHost(t, b)
			expectFailure(t, b.Run(), "no space left on device")
			expectClean()
		})
	}
}

func TestADiskWithNoRoomForATemplateCostsOnlyTime(t *testing.T) {
	if !fixture.Stress() {
		t.Skip("it boots twice: run `make stress`")
	}
	disk, b := smallDisk(t, "1m"), shell(t, "echo ran")
	b.Env = append(b.Env, "CSBX_DATA_DIR="+disk)
	fixture.Expect(t, "the result", b.Run(), fixture.Result{Stdout: "ran\n"})
	if left, _ := filepath.Glob(filepath.Join(disk, "templates", "*", "*")); len(left) > 0 {
		t.Errorf("left behind: %v", left)
	}
}

func TestDisksThatFillUnderARunningContainer(t *testing.T) {
	root, volume, b := smallDisk(t, "1m"), smallDisk(t, "1m"), shell(t, idle)
	b.StateRoot = root
	b.Bind(volume, "/volume")
	expectClean := watchHost(t, b)
	container := b.Start()
	expectFailure(t, b.Exec("head -c 2000000 /dev/zero | cat >/volume/big"), "No space left on device")
	b.Output("rm /volume/big; echo room >/volume/small")

	fill(t, root)
	// A change that cannot be saved must not be made.
	expectFailure(t, b.Call("pause", b.ID), "no space left on device")
	fixture.Expect(t, "the file", b.Output("cat /volume/small"), "room\n")
	b.Must("kill", b.ID, "KILL")
	if result := container.Wait(); result.Status != statusKilled {
		t.Errorf("got %v", result)
	}
	b.Must("delete", b.ID)
	expectClean()
}

func TestAContainerWithDamagedStateCanBeDeleted(t *testing.T) {
	for name, damage := range map[string]func(string) error{
		"cut short": func(path string) error { return os.Truncate(path, 100) },
		"both records empty": func(path string) error {
			return errors.Join(os.Truncate(path, 0), os.Truncate(filepath.Join(filepath.Dir(path), "sandbox.json"), 0))
		},
	} {
		t.Run(name, func(t *testing.T) {
			b := doubled(t, "nothing")
			pinNetwork(t, b)
			expectClean := watchHost(t, b)
			container := b.Start()
			fixture.Check(t, damage(filepath.Join(b.StateRoot, b.ID, "state.json")))
			for _, verb := range []string{"state", "kill", "delete"} {
				expectFailure(t, b.Call(verb, b.ID), "damaged.*delete --force")
			}
			b.Must("list")
			b.Must("delete", "--force", b.ID)
			expectClean()
			if result := container.Wait(); result.Status == 0 {
				t.Errorf("got %v", result)
			}
		})
	}
}

func TestALaterRunCollectsWhatACrashOfTheHostLeft(t *testing.T) {
	const otherBoot = "00000000-0000-0000-0000-000000000000"
	b := doubled(t, "nothing")
	b.Flags = append(b.Flags, "--profile", "c-run")
	hookRan := filepath.Join(b.Dir, "poststop")
	b.Spec.Hooks = &specs.Hooks{Poststop: []specs.Hook{{Path: "/bin/sh", Args: []string{"sh", "-c", ": >" + hookRan}}}}
	b.Create()
	state := filepath.Join(b.StateRoot, b.ID, "state.json")
	saved, boot := fixture.ReadFile(t, state), strings.TrimSpace(fixture.ReadFile(t, "/proc/sys/kernel/random/boot_id"))
	b.Must("delete", "--force", b.ID)
	fixture.Check(t, os.Remove(hookRan))

	// This is what the disk holds when the host comes back.
	disk := filepath.Join(fixture.DataDir(), "scratch", otherBoot+"-disk")
	fixture.WriteFile(t, state, strings.ReplaceAll(saved, boot, otherBoot), 0o600)
	fixture.WriteFile(t, filepath.Join(b.StateRoot, "@boot"), otherBoot, 0o600)
	fixture.WriteFile(t, disk, "", 0o600)

	b.Create()
	if _, err := os.Stat(disk); err == nil {
		t.Error("the old scratch disk is still there")
	}
	if _, err := os.Stat(hookRan); err != nil {
		t.Errorf("the old container's poststop hook did not run: %v", err)
	}
}

package plan

import (
	"fmt"
	"slices"
	"strings"
	"testing"

	"github.com/opencontainers/runtime-spec/specs-go"

	"github.com/csbx/csbx/pkg/internal/checkpoint"
	"github.com/csbx/csbx/pkg/internal/profile"
	"github.com/csbx/csbx/pkg/internal/settings"
)

func TestOnlyAnEnginesLayerIsWrittenUnderAProfile(t *testing.T) {
	saved := func(terms checkpoint.Terms) *checkpoint.Image {
		image := &checkpoint.Image{}
		image.Terms = terms
		return image
	}
	withLayer := checkpoint.Terms{termLayer: "digest"}
	for name, c := range map[string]struct {
		change func(*Input)
		want   string
	}{
		"a layer":               {func(*Input) {}, "written"},
		"a read-only container": {func(in *Input) { in.Spec.Root.Readonly = true }, "sealed"},
		"a user's bundle":       {func(in *Input) { in.Dir = "/bundle" }, "overlaid"},
		"the annotation":        {func(in *Input) { in.Spec.Annotations = map[string]string{annotationRoot: "discard"} }, "overlaid"},
		"the pod's annotation":  {func(in *Input) { in.Pod.Annotations = map[string]string{annotationRoot: "discard"} }, "overlaid"},
		"an older guest":        {func(in *Input) { in.Pod.OlderGuest = true }, "overlaid"},
		"saved with an overlay": {func(in *Input) { in.Checkpoint = saved(nil) }, "overlaid"},
		"saved on a layer":      {func(in *Input) { in.Checkpoint = saved(withLayer) }, "written"},
		"saved on a layer, and restored on a directory": {
			func(in *Input) { in.Checkpoint, in.Dir = saved(withLayer), "/bundle" }, "the saved container wrote to its engine's layer",
		},
	} {
		in := input(settings.Settings{Profile: profile.Build})
		in.Dir, in.Spec.Root.Readonly = "/run/containerd/io.containerd.runtime.v2.task/default/id", false
		c.change(&in)
		// A checkpoint that a restore would admit has tests of its own.
		image := in.Checkpoint
		in.Checkpoint = nil
		p, err := New(in)
		check(t, err)
		if image != nil {
			in.Checkpoint, p.ReadOnlyRoot, p.Terms = image, false, checkpoint.Terms{}
			err = p.confineRoot(in, profile.Disk{})
		}
		got := map[[3]bool]string{{false, false, true}: "written", {false, true, true}: "sealed", {true, false, false}: "overlaid"}[[3]bool{
			p.ReadOnlyRoot, p.SealRoot, p.Terms[termLayer] != "",
		}]
		if err != nil {
			got = err.Error()
		}
		if !strings.HasPrefix(got, c.want) || strings.Contains(fmt.Sprint(p.Notes), "setuid") != in.Pod.OlderGuest {
			t.Errorf("%s: got %q with the notes %q, want %q", name, got, p.Notes, c.want)
		}
	}
}

func TestALimitAboveTheProfilesIsNotOverruledInSilence(t *testing.T) {
	line := func(holds, asked, key string) string {
		return fmt.Sprintf("the limit of %s in the profile c-build holds, not the %s asked for; raise limits.%s in a profile file", holds, asked, key)
	}
	for name, c := range map[string]struct {
		asked *specs.LinuxResources
		want  []string
	}{
		"none":      {limits(0, -1), nil},
		"the same":  {limits(1<<30, 200000), nil},
		"more":      {limits(3<<30, 250000), []string{line("1GiB", "3GiB", "memory"), line("2 CPUs", "2.5", "cpus")}},
		"unified":   {&specs.LinuxResources{Unified: map[string]string{"memory.max": "2147483648"}}, []string{line("1GiB", "2GiB", "memory")}},
		"more pids": {&specs.LinuxResources{Pids: &specs.LinuxPids{Limit: new(int64(2048))}}, nil},
	} {
		in := input(settings.Settings{Profile: profile.Build})
		in.Spec.Linux.Resources = c.asked
		p, err := New(in)
		check(t, err)
		if !slices.Equal(p.Warnings, c.want) || c.asked.Pids != nil && !slices.Contains(p.Notes, line("256 processes", "2048", "pids")) {
			t.Errorf("%s: got %q, and the notes %q", name, p.Warnings, p.Notes)
		}
	}
}

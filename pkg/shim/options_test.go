package shim

import (
	"errors"
	"testing"

	runcoptions "github.com/containerd/containerd/api/types/runc/options"
	runtimeoptions "github.com/containerd/containerd/api/types/runtimeoptions/v1"
	"google.golang.org/protobuf/types/known/anypb"
)

func TestATasksOptionsDoNotDisplaceTheConfiguration(t *testing.T) {
	noPivot := encode(t, &runcoptions.Options{NoPivotRoot: true})
	stored := func(encoded *anypb.Any, err error) func() (*anypb.Any, error) {
		return func() (*anypb.Any, error) { return encoded, err }
	}
	got, err := chooseOptions(noPivot, stored(encode(t, &runtimeoptions.Options{ConfigPath: "/a.toml"}), nil))
	if err != nil || got.configPath != "/a.toml" || !got.noPivotRoot {
		t.Errorf("with a file: %+v, %v", got, err)
	}
	got, err = chooseOptions(noPivot, stored(encode(t, &runtimeoptions.Options{ConfigBody: []byte("profile = 'c-run'")}), nil))
	if err != nil || len(got.configBody) == 0 {
		t.Errorf("with CRI's table: %+v, %v", got, err)
	}
	if got, err = chooseOptions(noPivot, stored(nil, nil)); err != nil || !got.noPivotRoot {
		t.Errorf("with none: %+v, %v", got, err)
	}
	down := errors.New("the daemon is down")
	if _, err := chooseOptions(noPivot, stored(nil, down)); !errors.Is(err, down) {
		t.Errorf("with no answer: %v", err)
	}
	if _, err := chooseOptions(noPivot, stored(&anypb.Any{TypeUrl: "example.Options"}, nil)); err == nil {
		t.Error("options of an unknown type were dropped")
	}
	if _, err := chooseOptions(nil, stored(nil, down)); err != nil {
		t.Errorf("the daemon was asked with no need: %v", err)
	}
}

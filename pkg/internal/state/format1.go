package state

import (
	"encoding/json"
	"io/fs"
	"os"

	"github.com/opencontainers/runtime-spec/specs-go"

	"github.com/csbx/csbx/pkg/protocol"
)

// sandboxOfFormat1 returns a sandbox's file as format 2 would have it. Format 1 kept
// the sandbox under the key "vm" of its first container's record. The sandbox gets
// its own file at its first change.
func (d *Dir) sandboxOfFormat1(name string) ([]byte, error) {
	data, err := os.ReadFile(d.Path(map[string]string{sandboxFile: containerFile, sandboxSpare: containerSpare}[name]))
	if err != nil {
		return nil, err
	}
	var first Container
	if !first.decode(data) || first.VM == nil {
		return nil, fs.ErrNotExist
	}
	vm := struct {
		Sandbox
		PodResources *specs.LinuxResources
		Features     []string
	}{Sandbox: Sandbox{
		Format: Format, ID: first.ID, Cgroup: first.Cgroup, Annotations: first.Annotations, Profile: first.Profile,
		Monitor: first.StandIn, User: first.User, Resources: first.Resources,
	}}
	if err := json.Unmarshal(first.VM, &vm); err != nil {
		return nil, err
	}
	if vm.PodResources != nil {
		vm.Pod, vm.Resources = true, *vm.PodResources
	}
	if len(vm.Features) > 0 { // 0.2.0 lists them all, and 0.1.0 none.
		vm.Revision = protocol.FirstRevision
	}
	return json.Marshal(vm.Sandbox)
}

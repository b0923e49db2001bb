package firecracker

import (
	"context"
	"fmt"
	"net/http"

	"github.com/csbx/csbx/pkg/protocol"
)

const spareMemoryPath = "/hotplug/memory"

// addSpareMemory sets addresses aside for a virtio-mem device. The guest cannot
// reach them until it has been given memory there.
func (a *api) addSpareMemory(ctx context.Context, mib int64) error {
	if mib == 0 {
		return nil
	}
	// Every start does some work for each of KVM's slots, so there are few.
	const slots, step = 8, protocol.MemoryStepMiB
	slot := (mib + slots*step - 1) / (slots * step) * step
	return a.send(ctx, http.MethodPut, spareMemoryPath, fmt.Sprintf(`{"total_size_mib":%d,"slot_size_mib":%d}`, slots*slot, slot))
}

// OfferMemory implements [vmm.Driver].
func (Driver) OfferMemory(ctx context.Context, pid int, mib int64) error {
	api := newAPI(jailOf(pid).dial)
	defer api.close()
	return api.send(ctx, http.MethodPatch, spareMemoryPath, fmt.Sprintf(`{"requested_size_mib":%d}`, mib))
}

package plan

import "github.com/csbx/csbx/pkg/internal/bundle"

func (p *Plan) planSize(in Input) (err error) {
	if in.Pod.Resources != nil {
		p.Size = bundle.Pod{Resources: *in.Pod.Resources}.Size(in.capacity())
		return nil
	}
	p.SpareMiB = in.Host.Memory >> 20
	p.Size, err = bundle.SizeFor(p.Resources, in.capacity())
	return err
}

func (in Input) capacity() bundle.Capacity {
	capacity := bundle.Capacity{DefaultMemory: int64(in.Settings.DefaultMemory), Memory: in.Host.Memory, CPUs: in.Host.CPUs}
	if in.Settings.MaxCPUs > 0 {
		capacity.CPUs = min(capacity.CPUs, in.Settings.MaxCPUs)
	}
	return capacity
}

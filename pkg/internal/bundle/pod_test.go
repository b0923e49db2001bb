package bundle

import "testing"

func TestPodSize(t *testing.T) {
	for _, c := range []struct {
		memory, quota string
		want          Size
	}{
		{"", "", Size{MemoryMiB: 2048, CPUs: 8}},
		{"0", "0", Size{MemoryMiB: 2048, CPUs: 8}},
		{"33554432", "10000", Size{MemoryMiB: 256, CPUs: 1}},
		{"268435456", "200000", Size{MemoryMiB: 416, CPUs: 2}},
		{"1073741824", "250000", Size{MemoryMiB: 1216, CPUs: 3}},
		{"4294967296", "6400000", Size{MemoryMiB: 4416, CPUs: 8}},
	} {
		pod := PodOf(map[string]string{annotationType: "sandbox", annotationMemory: c.memory, annotationCPUQuota: c.quota})
		if got := pod.Size(testCapacity); got != c.want {
			t.Errorf("%+v: got %+v", c, got)
		}
	}
}

package bundle

import "testing"

func TestPodSize(t *testing.T) {
	for _, c := range []struct {
		memory, quota string
		want          Size
	}{
		{"", "", Size{2048, 8}},
		{"0", "0", Size{2048, 8}},
		{"33554432", "10000", Size{256, 1}},
		{"268435456", "200000", Size{416, 2}},
		{"1073741824", "250000", Size{1216, 3}},
		{"4294967296", "6400000", Size{4416, 8}},
	} {
		pod := PodOf(map[string]string{annotationType: "sandbox", annotationMemory: c.memory, annotationCPUQuota: c.quota})
		if got := pod.Size(testCapacity); got != c.want {
			t.Errorf("%+v: got %+v", c, got)
		}
	}
}

package events

import "testing"

func TestOnlyTheWholeVMsMemoryIsTheCeiling(t *testing.T) {
	const start = "constraint=CONSTRAINT_MEMCG,nodemask=(null),cpuset=job,mems_allowed=0,"
	for scope, want := range map[string]bool{"oom_memcg=/csbx": true, "global_oom": true, "oom_memcg=/csbx/job": false, "oom_memcg=/csbx/job/csbx": false} {
		if got := isCeiling(start + scope + ",task_memcg=/csbx/job,task=a,global_oom,pid=7,uid=0"); got != want {
			t.Errorf("%s: got %t", scope, got)
		}
	}
}

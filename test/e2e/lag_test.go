package e2e

import (
	"fmt"
	"strings"
	"testing"
	"time"

	"github.com/csbx/csbx/test/internal/fixture"
)

// Setting the guest's clock stands for the drift of a long run.
func TestAClockThatHasDrifted(t *testing.T) {
	const hour = 3600
	b := fixture.Idle(t)
	b.Grant("CAP_SYS_TIME")
	b.Volume("/w")
	b.Start()
	for _, write := range []string{"echo >/w/f", "echo >>/w/f", "touch /w/f", "mkdir /w/d; mv /w/d /w/e"} {
		script := fmt.Sprintf(`date -s @$(($(date +%%s) - %d)) >/dev/null; %s; stat -c '%%Y %%Z' /w /w/*; date +%%s`, hour, write)
		times := strings.Fields(b.Output(script))
		for _, stamp := range times {
			if now := times[len(times)-1]; number(t, stamp) > number(t, now) {
				t.Errorf("after %q a file has the time %s, and the clock %s", write, stamp, now)
			}
		}
	}

	ahead := time.Now().Unix() + hour
	b.Output(fmt.Sprintf("date -s @%d", ahead))
	fixture.Eventually(t, "the guest's clock runs slow", func() bool { return strings.Contains(b.Output("sleep 1; adjtimex"), " 9000 ") })
	if now := number(t, b.Output("touch /w/f; date +%s")); now < ahead {
		t.Errorf("the clock jumped back from %d to %d", ahead, now)
	}
}

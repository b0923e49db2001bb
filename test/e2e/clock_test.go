package e2e

import (
	"fmt"
	"strconv"
	"strings"
	"testing"
	"time"

	"golang.org/x/sys/unix"

	"github.com/csbx/csbx/test/internal/fixture"
)

// make warns of a makefile that is later than its clock.
const recursiveMakefile = `all:
	@for i in 1 2 3 4; do printf 'all:\n\t@:\n' >sub.mk; $(MAKE) -s -f sub.mk; done
`

func TestNoNewFileIsFromTheFuture(t *testing.T) {
	for name, warm := range map[string]bool{"cold start": false, "restore": true} {
		t.Run(name, func(t *testing.T) {
			b := fixture.New(t, fixture.GCC, "sh", "-c", "make -s -C /w; echo built; exec sleep 86400")
			b.Flags = []string{fmt.Sprint("--warm-start=", warm)}
			fixture.WriteFile(t, b.Volume("/w")+"/Makefile", recursiveMakefile, 0o644)
			container := b.Start()
			container.AwaitOutput("built")
			fixture.Expect(t, "make's warnings", fixture.ReadFile(t, container.StderrPath), "")
			b.Must("pause", b.ID)
			b.Must("resume", b.ID)
			expect(t, b.Exec("make -s -C /w"), fixture.Result{})

			before := time.Now().UnixNano()
			guest, err := strconv.ParseInt(strings.TrimSpace(b.Output("date +%s%N")), 10, 64)
			if after := time.Now().UnixNano(); err != nil || guest < before || guest > after {
				t.Errorf("the guest read %d between %d and %d: %v", guest, before, after, err)
			}
		})
	}
}

func stepHostClock(t *testing.T, by time.Duration) {
	_, err := unix.Adjtimex(&unix.Timex{Modes: unix.ADJ_SETOFFSET, Time: unix.NsecToTimeval(by.Nanoseconds())})
	fixture.Check(t, err)
}

func TestTheGuestFollowsTheHostsClock(t *testing.T) {
	if !fixture.InLab() {
		t.Skip("it sets the host's clock, so it runs only in the lab host")
	}
	const hour = 3600
	// This touches no file, so only the monitor can move its clock.
	b := fixture.Shell(t, "while :; do date +%s; sleep 1; done")
	b.Grant("CAP_SYS_TIME")
	container := b.Start()
	awaitLead := func(want int64) {
		t.Helper()
		fixture.Eventually(t, fmt.Sprintf("the guest is %d s ahead", want), func() bool {
			lines := strings.Fields("0 " + fixture.ReadFile(t, container.StdoutPath))
			guest, _ := strconv.ParseInt(lines[len(lines)-1], 10, 64)
			off := guest - time.Now().Unix() - want
			return -60 < off && off <= 0
		})
	}
	awaitLead(0)

	// A guest that is ahead only runs slow, even when the host steps forward.
	b.Output(fmt.Sprintf("date -s @%d", time.Now().Unix()+2*hour))
	stepHostClock(t, time.Hour)
	giveBack := time.Hour
	t.Cleanup(func() { stepHostClock(t, -giveBack) })
	fixture.Eventually(t, "the guest's clock runs slow", func() bool { return strings.Contains(b.Output("adjtimex"), " 9000 ") })
	awaitLead(hour)

	for _, step := range []time.Duration{2 * time.Hour, -3 * time.Hour} {
		stepHostClock(t, step)
		giveBack += step
		awaitLead(0)
		b.Output("touch /new; test $(stat -c %Y /new) -le $(date +%s)")
	}
}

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

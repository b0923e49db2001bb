package proc

import (
	"os"
	"strings"
	"time"
)

// tick is the unit of times in /proc.
const tick = 10 * time.Millisecond

// CPU is how one has spent its time since the boot.
type CPU struct {
	// Busy is time in which it ran anything. Stolen is time in which it wanted to run, and
	// the host did not let it. If it was waking from sleep, that counts as Idle too.
	Busy, Idle, Stolen time.Duration
}

// CPUs reads /proc/stat.
func CPUs() []CPU {
	text, _ := os.ReadFile("/proc/stat") // Without it no time is known to be stolen.
	return parseCPUs(string(text))
}

func parseCPUs(text string) (cpus []CPU) {
	// These are the numbers of the fields in proc_stat(5).
	const user, nice, system, idle, ioWait, irq, softIRQ, steal = 1, 2, 3, 4, 5, 6, 7, 8
	for line := range strings.Lines(text) {
		if !strings.HasPrefix(line, "cpu") || strings.HasPrefix(line, "cpu ") {
			continue
		}
		words := Words(strings.Fields(line))
		sum := func(fields ...int) (total time.Duration) {
			for _, field := range fields {
				total += tick * time.Duration(words.Number(field))
			}
			return total
		}
		cpus = append(cpus, CPU{Busy: sum(user, nice, system, irq, softIRQ), Idle: sum(idle, ioWait), Stolen: sum(steal)})
	}
	return cpus
}

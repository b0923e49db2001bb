package checkpoint

import (
	"bufio"
	"fmt"
	"io"
	"os"
	"regexp"
	"slices"
	"strings"
)

// CPU is the kind of processor that a guest has seen. Its kernel and its programs
// have chosen their instructions, their clock's rate and their mitigations by it.
type CPU struct {
	Model        string   `json:"model"`
	Instructions []string `json:"instructions"`
}

// LocalCPU describes the host's.
func LocalCPU() (CPU, error) {
	info, err := os.Open("/proc/cpuinfo")
	if err != nil {
		return CPU{}, err
	}
	defer info.Close()
	return parseCPU(info), nil
}

func parseCPU(info io.Reader) (cpu CPU) {
	// The other flags come and go with the host's kernel and microcode.
	instructions := regexp.MustCompile(`^(adx|aes|amx|avx|bmi|f16c|fma|gfni|hle|movbe|pclmul|pku|popcnt|rdrand|rdseed|rtm|sha_|sse|ssse|vaes|vpclmul|xsave)`)
	for lines := bufio.NewScanner(info); lines.Scan() && lines.Text() != ""; {
		switch key, value, _ := strings.Cut(lines.Text(), ":"); strings.TrimSpace(key) {
		case "model name":
			cpu.Model = strings.TrimSpace(value)
		case "flags":
			cpu.Instructions = slices.DeleteFunc(strings.Fields(value), func(flag string) bool { return !instructions.MatchString(flag) })
		}
	}
	return cpu
}

// fits refuses a host on which a guest that has seen c could not go on.
func (c CPU) fits(host CPU) error {
	if c.Model != host.Model {
		return fmt.Errorf("it was made on the CPU %q, and this host has %q; restore it on a host with the same CPU model", c.Model, host.Model)
	}
	for _, name := range c.Instructions {
		if !slices.Contains(host.Instructions, name) {
			return fmt.Errorf("it was made on a CPU with %q, which this host's lacks; restore it on a host with the same CPU model", name)
		}
	}
	return nil
}

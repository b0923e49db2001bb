package bundle

import (
	"cmp"
	"errors"
	"fmt"
	"maps"
	"math"
	"slices"
	"sort"
	"strconv"
	"strings"

	"github.com/opencontainers/cgroups"
	"github.com/opencontainers/runc/libcontainer/configs"
	"github.com/opencontainers/runtime-spec/specs-go"

	"github.com/csbx/csbx/pkg/internal/stricttoml"
)

// These cgroup files stay under unified, since no field means quite the same.
const (
	swapFile      = "memory.swap.max"
	ioWeightFile  = "io.weight"
	bfqWeightFile = "io.bfq.weight"
)

const maxWeight = 10_000

// Fold checks a set of limits, and returns it with each file under unified
// moved to the field that means the same. As in runc, the file wins. So all
// that sizes a VM or a cgroup needs to know only one spelling.
func Fold(r specs.LinuxResources) (specs.LinuxResources, error) {
	r.Unified = maps.Clone(r.Unified)
	for _, file := range slices.Sorted(maps.Keys(r.Unified)) {
		text := r.Unified[file]
		if err := foldFile(&r, file, strings.TrimSpace(text)); err != nil {
			return r, fmt.Errorf("linux.resources.unified has the malformed %s %.64q; %w", file, text, err)
		}
	}
	if cpu := r.CPU; cpu != nil && cpu.Idle != nil && *cpu.Idle == 1 {
		own(&r.CPU).Shares = nil // The kernel drops the weight of an idle cgroup, and refuses a new one.
	}
	if _, err := configs.ToCPUSet(cpuset(r)); err != nil {
		return r, fmt.Errorf("the cpuset %.64q is malformed (%w); use a list such as 0-3,6", cpuset(r), err)
	}
	return r, nil
}

func foldFile(r *specs.LinuxResources, file, text string) (err error) {
	var n int64
	switch file {
	case "memory.max":
		memory := own(&r.Memory)
		if memory.Swap != nil && *memory.Swap > 0 && memory.Limit != nil && *memory.Limit > 0 {
			// That field counts memory too, so it cannot stay beside another limit.
			r.Unified[swapFile] = cmp.Or(r.Unified[swapFile], strconv.FormatInt(max(0, *memory.Swap-*memory.Limit), 10))
			memory.Swap = nil
		}
		n, err = parseBytes(text)
		memory.Limit = notZero(n)
	case "memory.low":
		n, err = parseBytes(text)
		own(&r.Memory).Reservation = notZero(n)
	case swapFile, "memory.high", "memory.min":
		if n, err = parseBytes(text); n >= 0 {
			text = strconv.FormatInt(n, 10)
		}
		r.Unified[file] = strings.ToLower(text)
		return err
	case "pids.max":
		n, err = parseLimit(text, 0, math.MaxInt32)
		own(&r.Pids).Limit = notZero(n)
	case "cpu.max":
		err = foldQuota(own(&r.CPU), strings.Fields(text))
	case "cpu.max.burst":
		n, err = parseNumber(text, 0, math.MaxInt64)
		own(&r.CPU).Burst = new(uint64(n))
	case "cpu.weight":
		n, err = parseNumber(text, 1, maxWeight)
		own(&r.CPU).Shares = new(sharesFor(uint64(n)))
	case "cpu.idle":
		n, err = parseNumber(text, 0, 1)
		own(&r.CPU).Idle = &n
	case "cpuset.cpus":
		cpu := own(&r.CPU)
		cpu.Cpus = cmp.Or(text, cpu.Cpus)
	case "cpuset.mems":
		cpu := own(&r.CPU)
		cpu.Mems = cmp.Or(text, cpu.Mems)
	case "io.max":
		err = foldThrottles(own(&r.BlockIO), text)
	default:
		return nil
	}
	delete(r.Unified, file)
	return err
}

// own replaces a section, which may be nil or shared, by a copy to write to.
func own[Section any](section **Section) *Section {
	*section = new(*cmp.Or(*section, new(Section)))
	return *section
}

// notZero is for a field in which zero would mean no limit. One is as tight.
func notZero(limit int64) *int64 { return new(cmp.Or(limit, 1)) }

func parseNumber(text string, least, most int64) (int64, error) {
	n, err := strconv.ParseInt(text, 10, 64)
	if err != nil || n < least || n > most {
		return 0, fmt.Errorf("use a whole number from %d to %d", least, most)
	}
	return n, nil
}

// parseLimit is parseNumber that also takes "max", for which it returns -1.
func parseLimit(text string, least, most int64) (int64, error) {
	if strings.EqualFold(text, "max") {
		return -1, nil
	}
	n, err := parseNumber(text, least, most)
	if err != nil {
		return 0, fmt.Errorf("%w, or max", err)
	}
	return n, nil
}

func parseBytes(text string) (int64, error) {
	if n, err := parseLimit(text, 0, math.MaxInt64); err == nil {
		return n, nil
	}
	var size stricttoml.Size
	if size.UnmarshalText([]byte(text)) != nil {
		return 0, errors.New("use a size such as 64M or 4G, or max")
	}
	return int64(size), nil
}

func foldQuota(cpu *specs.LinuxCPU, fields []string) error {
	// These are the kernel's bounds, in microseconds.
	const least, longestPeriod, largestQuota = 1000, 1_000_000, 1<<44 - 1
	if len(fields) < 1 || len(fields) > 2 {
		return errors.New(`use a quota and a period, such as "50000 100000"`)
	}
	quota, err := parseLimit(fields[0], least, largestQuota)
	if err != nil {
		return fmt.Errorf("for the quota, %w", err)
	}
	cpu.Quota = &quota
	if len(fields) == 2 {
		period, err := parseNumber(fields[1], least, longestPeriod)
		if err != nil {
			return fmt.Errorf("for the period, %w", err)
		}
		cpu.Period = new(uint64(period))
	}
	return nil
}

// sharesFor returns the most shares that cgroup v2 turns into a weight.
func sharesFor(weight uint64) uint64 {
	const mostShares = 1 << 18
	return uint64(sort.Search(mostShares, func(shares int) bool { return cgroups.ConvertCPUSharesToCgroupV2Value(uint64(shares+1)) > weight }))
}

func parseDevice(text string) (device specs.LinuxBlockIODevice, err error) {
	major, minor, _ := strings.Cut(text, ":")
	var minorErr error
	device.Major, err = parseNumber(major, 0, math.MaxInt32)
	device.Minor, minorErr = parseNumber(minor, 0, math.MaxInt32)
	return device, cmp.Or(err, minorErr)
}

func foldThrottles(io *specs.LinuxBlockIO, text string) error {
	errForm := errors.New(`use a line such as "8:0 rbps=1048576 wiops=max" for each device`)
	lists := map[string]*[]specs.LinuxThrottleDevice{
		"rbps": &io.ThrottleReadBpsDevice, "wbps": &io.ThrottleWriteBpsDevice,
		"riops": &io.ThrottleReadIOPSDevice, "wiops": &io.ThrottleWriteIOPSDevice,
	}
	for line := range strings.Lines(text) {
		name, rates, _ := strings.Cut(strings.Join(strings.Fields(line), " "), " ")
		device, err := parseDevice(name)
		if err != nil && name != "" {
			return errForm
		}
		for field := range strings.FieldsSeq(rates) {
			key, value, _ := strings.Cut(field, "=")
			rate, err := parseLimit(value, 1, math.MaxInt64)
			list := lists[key]
			if err != nil || list == nil {
				return errForm
			}
			others := slices.DeleteFunc(slices.Clone(*list), func(t specs.LinuxThrottleDevice) bool { return t.LinuxBlockIODevice == device })
			// Both versions of cgroups take the largest number, which -1 becomes, for no limit.
			*list = append(others, specs.LinuxThrottleDevice{LinuxBlockIODevice: device, Rate: uint64(rate)})
		}
	}
	return nil
}

// ForCgroupV1 rewrites what [HostResources] left under unified, for a host that
// has no such files. It refuses what has no counterpart there.
func ForCgroupV1(host *specs.LinuxResources) error {
	for _, file := range slices.Sorted(maps.Keys(host.Unified)) {
		if file != ioWeightFile && file != bfqWeightFile {
			return fmt.Errorf("%s in linux.resources.unified is for the host, which has cgroup v1; remove it, or use a host with cgroup v2", file)
		}
		if err := foldWeights(own(&host.BlockIO), file, host.Unified[file]); err != nil {
			return fmt.Errorf("linux.resources.unified has the malformed %s %.64q; %w", file, host.Unified[file], err)
		}
	}
	host.Unified = nil
	return nil
}

func foldWeights(io *specs.LinuxBlockIO, file, text string) error {
	const least, most = 10, 1000
	for line := range strings.Lines(strings.TrimSpace(text)) {
		name, value, named := strings.Cut(strings.Join(strings.Fields(line), " "), " ")
		if !named {
			name, value = "default", name
		}
		n, err := parseNumber(value, 1, maxWeight)
		if err != nil {
			return err
		}
		if file == ioWeightFile {
			n = least + (n-1)*(most-least)/(maxWeight-1) // The reverse of what runc does for cgroup v2.
		}
		weight := new(uint16(min(n, most)))
		if name == "default" {
			io.Weight = weight
		} else if device, err := parseDevice(name); err == nil {
			io.WeightDevice = append(slices.Clip(io.WeightDevice), specs.LinuxWeightDevice{LinuxBlockIODevice: device, Weight: weight})
		} else {
			return errors.New(`use a line such as "default 100" or "8:0 200"`)
		}
	}
	return nil
}

package memlimit

import (
	"errors"
	"os"
	"strconv"
	"strings"
)

// The reserve is the kernel's pool of 1 GiB huge pages, which the host fills by the
// kernel's command line. A page in the pool counts towards the guest's total, but
// is not touched, and has no map of its small pages until it is freed.
const (
	poolFile = "/sys/kernel/mm/hugepages/hugepages-1048576kB/nr_hugepages"

	pageMapSize = 16 << 20
	pageYield   = 1<<30 - pageMapSize
)

func reservePages() int64 {
	text, _ := os.ReadFile(poolFile) // A CPU or a kernel may have no such pages.
	pages, _ := strconv.ParseInt(strings.TrimSpace(string(text)), 10, 64)
	return pages
}

func shrinkReserve(pages int64) error {
	if err := os.WriteFile(poolFile, []byte(strconv.FormatInt(pages, 10)), 0); err != nil {
		return err
	}
	if reservePages() > pages {
		return errors.New("the guest's kernel could not free a page of its reserve")
	}
	return nil
}

// guardReserve keeps the containers from the pool, which any process could map, outside of
// its memory limit. It also sizes what the kernel holds back for the memory that is free.
func guardReserve(total, free int64) (err error) {
	if errors.Join(Cgroup.Write("hugetlb.1GB.max", "0"), Cgroup.Write("hugetlb.1GB.rsvd.max", "0")) != nil {
		return shrinkReserve(0) // This kernel has no such controller.
	}
	for _, setting := range [][2]string{
		{"min_free_kbytes", "8192"},
		{"watermark_scale_factor", "1"},
		// No device needs low addresses.
		{"lowmem_reserve_ratio", "0 0 0 0"},
		// Free pages that a CPU keeps at hand do not go back to the host.
		{"percpu_pagelist_high_fraction", strconv.FormatInt(32*total/free, 10)},
	} {
		err = errors.Join(err, os.WriteFile("/proc/sys/vm/"+setting[0], []byte(setting[1]), 0))
	}
	return err
}

// Package disk makes the file systems that a guest uses as disks. The host
// never mounts one, and never reads one that a guest has had.
package disk

import (
	"errors"
	"fmt"
	"os"
	"os/exec"

	"github.com/csbx/csbx/pkg/internal/failure"
	"github.com/csbx/csbx/pkg/protocol"
)

// features are named in full, so that the host's mke2fs.conf has no say.
const features = "none,extent,dir_index,dir_nlink,filetype,ext_attr,large_file,huge_file,flex_bg,sparse_super,sparse_super2"

// Formatter finds mke2fs. An engine's PATH may lack sbin.
func Formatter() (string, error) {
	for _, name := range []string{"mke2fs", "/usr/sbin/mke2fs", "/sbin/mke2fs"} {
		if path, err := exec.LookPath(name); err == nil {
			return path, nil
		}
	}
	return "", failure.WithRemedy(errors.New("there is no mke2fs, which the C profiles and Docker in Docker need"), "install the package e2fsprogs")
}

// FormatScratch makes an empty file system in a new, sparse file. It has no
// journal, backups or checksums, since it never outlives its VM.
func FormatScratch(file *os.File, size int64) error {
	return format(file, size, "-i", "8192", "-O", features+",uninit_bg")
}

// formatLasting is for a file system that must survive its VM's death.
func formatLasting(file *os.File, size int64) error {
	return format(file, size, "-i", "16384", "-J", "size=64", "-O", features+",has_journal,metadata_csum,extra_isize")
}

func format(file *os.File, size int64, options ...string) error {
	if err := file.Truncate(size); err != nil {
		return err
	}
	program, err := Formatter()
	if err != nil {
		return err
	}
	cmd := exec.Command(program, "-q", "-F", "-b", "4096", "-I", "256", "-m", "0",
		"-E", "lazy_itable_init=1,lazy_journal_init=1,nodiscard,num_backup_sb=0")
	cmd.Args, cmd.ExtraFiles = append(append(cmd.Args, options...), "/dev/fd/3"), []*os.File{file}
	if output, err := cmd.CombinedOutput(); err != nil {
		return fmt.Errorf("mke2fs: %w: %s", err, protocol.Printable(string(output), 512))
	}
	return nil
}

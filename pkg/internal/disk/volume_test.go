package disk

import (
	"errors"
	"fmt"
	"os"
	"os/exec"
	"path/filepath"
	"sync"
	"testing"

	"golang.org/x/sys/unix"

	"github.com/csbx/csbx/pkg/protocol"
)

func TestANewVolumeGetsOneSparseImage(t *testing.T) {
	volume := t.TempDir()
	if err := os.MkdirAll(filepath.Join(volume, "copied", "up"), 0o755); err != nil {
		t.Fatal(err)
	}
	var racers sync.WaitGroup
	for range 3 {
		racers.Go(func() {
			if err := Furnish(volume); err != nil {
				t.Error(err)
			}
		})
	}
	racers.Wait()
	image := filepath.Join(volume, protocol.DiskImage)
	var first, second unix.Stat_t
	if err := unix.Stat(image, &first); err != nil || first.Size < smallestImage || first.Blocks*512 > 4<<20 || first.Mode&0o777 != 0o600 {
		t.Fatalf("the image is %+v (%v)", first, err)
	}
	if output, err := exec.Command("/sbin/e2fsck", "-fn", image).CombinedOutput(); err != nil {
		t.Errorf("e2fsck: %v: %s", err, output)
	}
	// From here on it is the guest's, whatever it holds and whatever lies beside it.
	err := errors.Join(os.WriteFile(image, []byte("junk"), 0), os.WriteFile(filepath.Join(volume, "note"), nil, 0o600))
	if err := errors.Join(err, Furnish(volume), unix.Stat(image, &second)); err != nil || second.Ino != first.Ino || second.Size != 4 {
		t.Errorf("the image has become %+v (%v)", second, err)
	}
}

func TestAVolumeWithOtherFilesIsLeftAlone(t *testing.T) {
	outside := t.TempDir()
	for name, fill := range map[string]func(volume string) error{
		"a file": func(v string) error { return os.WriteFile(v+"/f", nil, 0o600) },
		"a deep file": func(v string) error {
			return errors.Join(os.MkdirAll(v+"/a/b", 0o700), os.WriteFile(v+"/a/b/f", nil, 0o600))
		},
		"a FIFO":                     func(v string) error { return unix.Mkfifo(v+"/f", 0o600) },
		"a link to a folder":         func(v string) error { return os.Symlink(outside, v+"/l") },
		"a link by the image's name": func(v string) error { return os.Symlink(outside+"/target", v+"/"+protocol.DiskImage) },
		"many folders": func(v string) (err error) {
			for n := range maxFolders + 1 {
				err = errors.Join(err, os.Mkdir(fmt.Sprint(v, "/", n), 0o700))
			}
			return err
		},
	} {
		volume := t.TempDir()
		if err := fill(volume); err != nil {
			t.Fatal(err)
		}
		if err := Furnish(volume); !errors.Is(err, ErrUnsuitable) {
			t.Errorf("%s: got %v", name, err)
		}
		if _, err := os.Stat(filepath.Join(volume, protocol.DiskImage)); err == nil {
			t.Errorf("%s: an image was made", name)
		}
	}
}

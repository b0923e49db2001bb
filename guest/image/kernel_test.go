// Package image tests the choice of the guest's kernel, with the real apt on archives that it makes.
package image

import (
	"os"
	"os/exec"
	"path/filepath"
	"strings"
	"testing"

	"github.com/csbx/csbx/test/unit"
)

var (
	older  = kernel{"6.12.9+deb13-cloud-amd64", "xz", "xz", false}
	newest = kernel{"6.12.10+deb13-cloud-amd64", "zstd", "xz", false}
	later  = kernel{"7.2.1+deb14-cloud-amd64", "gzip", "zst", true}
)

func (k kernel) named(release string) kernel {
	k.release = release
	return k
}

func (k kernel) withModule(module string) kernel {
	k.module = module
	return k
}

func TestTheBuildFindsAKernelWhereverDebianHasMoved(t *testing.T) {
	if _, err := exec.LookPath("apt-get"); err != nil {
		t.Skip("the guest's kernel can be built only where there is apt")
	}
	keys := newSigner(t)
	for name, c := range map[string]struct {
		fill   func(*mirror)
		pinned string
		// want is the kernel to take, and refusal what to say if there is none.
		want    kernel
		refusal string
	}{
		"the newest of the series": {want: newest, fill: func(m *mirror) {
			m.addKernel("trixie", older)
			m.addKernel("trixie", newest.named("6.12.11+deb13-rt-amd64"))
			m.addKernel("trixie-security", newest)
			m.addKernel("stable", later)
		}},
		"one that is listed and gone": {want: older, fill: func(m *mirror) {
			m.addKernel("trixie", older)
			unit.Check(m, os.Remove(m.addKernel("trixie", newest)))
		}},
		"a later series, in split packages that are compressed otherwise": {want: later, fill: func(m *mirror) {
			m.addKernel("bookworm", older.named("6.1.0-9-cloud-amd64"))
			m.addKernel("stable", later)
		}},
		"no kernel for clouds, and a driver that is built in": {want: older.named("6.12.9+deb13-amd64"), fill: func(m *mirror) {
			m.addKernel("trixie", older.named("6.12.9+deb13-amd64").withModule("built in"))
			m.addKernel("trixie", older.named("6.12.11+deb13-rt-amd64"))
		}},
		"a driver that is gone": {want: older, fill: func(m *mirror) {
			m.addKernel("trixie", older)
			m.addKernel("trixie", newest.withModule("absent"))
		}},
		"a new key that the release before has": {want: newest, fill: func(m *mirror) {
			m.add("oldstable", "debian-archive-keyring", map[string][]byte{"usr/share/keyrings/debian-archive-keyring.gpg": shell(m.T, "/", `cat "$1"`, keys.keyring("new"))})
			m.addKernel("trixie", newest)
			m.sign("trixie", "new", "")
		}},
		"a new key that only vouches for itself": {refusal: "not signed", fill: func(m *mirror) {
			m.add("stable", "debian-archive-keyring", map[string][]byte{"usr/share/keyrings/debian-archive-keyring.gpg": shell(m.T, "/", `cat "$1"`, keys.keyring("new"))})
			m.addKernel("stable", newest)
			m.sign("stable", "new", "")
		}},
		"only an earlier series": {refusal: "no usable kernel", fill: func(m *mirror) { m.addKernel("bookworm", older.named("6.1.0-9-cloud-amd64")) }},
		"a pinned one, in a snapshot that has expired": {pinned: older.release, want: older, fill: func(m *mirror) {
			m.addKernel("trixie", older)
			m.addKernel("trixie", newest)
			m.sign("trixie", "old", "Valid-Until: Sun, 02 Jan 2000 00:00:00 UTC\n")
		}},
		"a pinned one that is gone": {pinned: older.release, refusal: "snapshot", fill: func(m *mirror) { m.addKernel("trixie", newest) }},
	} {
		t.Run(name, func(t *testing.T) {
			m, dir := &mirror{t, t.TempDir(), keys, map[string]string{}}, t.TempDir()
			c.fill(m)
			cmd := exec.Command("./debian-kernel", c.pinned, "driver", dir)
			// The first mirror has dropped every release, as it does when one goes to the archive.
			cmd.Env = append(os.Environ(), "DEBIAN_MIRROR=file:"+t.TempDir()+" copy:"+m.dir, "DEBIAN_KEYRING="+keys.keyring("old"))
			output, err := cmd.CombinedOutput()
			if (err != nil) != (c.refusal != "") || !strings.Contains(string(output), c.refusal) {
				t.Fatalf("%v: %s", err, output)
			}
			if err == nil {
				expectKernel(t, dir, c.want)
			}
		})
	}
}

func expectKernel(t *testing.T, dir string, want kernel) {
	if got := string(shell(t, dir, "cat release vmlinux")); got != want.release+"\n"+want.elf() {
		t.Errorf("got %q, want %s", got, want.release)
	}
	builtIn, err := os.ReadFile(filepath.Join(dir, "lib/modules", want.release, "modules.builtin"))
	unit.Check(t, err)
	initramfs := string(shell(t, ".", `./initramfs "$1" driver`, dir))
	if has := strings.Contains(initramfs, "modules/01-driver.ko\x00") && strings.Contains(initramfs, "\x7fELF"); has != (len(builtIn) == 0) {
		t.Errorf("the initramfs is %q", initramfs)
	}
}

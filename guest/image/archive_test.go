package image

import (
	"crypto/sha256"
	"encoding/binary"
	"fmt"
	"os"
	"os/exec"
	"path/filepath"
	"strings"
	"testing"

	"github.com/csbx/csbx/test/unit"
)

// shell runs a script in dir, and returns its output.
func shell(t *testing.T, dir, script string, args ...string) []byte {
	t.Helper()
	var stderr strings.Builder
	cmd := exec.Command("sh", append([]string{"-ec", script, "sh"}, args...)...)
	cmd.Dir, cmd.Stderr = dir, &stderr
	output, err := cmd.Output()
	if err != nil {
		t.Fatalf("%s: %v: %s", script, err, &stderr)
	}
	return output
}

func write(t *testing.T, path string, content []byte) {
	t.Helper()
	unit.Check(t, os.MkdirAll(filepath.Dir(path), 0o755), os.WriteFile(path, content, 0o644))
}

// signer has the keys "old" and "new".
type signer string

func newSigner(t *testing.T) signer {
	home := t.TempDir()
	t.Cleanup(func() { shell(t, home, "gpgconf --homedir . --kill gpg-agent") })
	shell(t, home, `chmod 700 .; for key in old new; do
		gpg --homedir . --batch --passphrase '' --quick-generate-key $key@test ed25519 sign never
		gpg --homedir . --export $key@test >$key.gpg
	done`)
	return signer(home)
}

func (s signer) keyring(key string) string { return filepath.Join(string(s), key+".gpg") }

// mirror is a Debian archive in a directory. It has the index of each suite.
type mirror struct {
	*testing.T
	dir     string
	signer  signer
	indexes map[string]string
}

// add puts a package in a suite, and returns the path of its file.
func (m *mirror) add(suite, name string, files map[string][]byte) string {
	tree, control := m.TempDir(), "Package: "+name+"\nVersion: 1\nArchitecture: amd64\nMaintainer: a <a@test>\nDescription: a\n"
	write(m.T, tree+"/DEBIAN/control", []byte(control))
	for path, content := range files {
		write(m.T, filepath.Join(tree, path), content)
	}
	file := suite + "_" + name + ".deb"
	deb := shell(m.T, m.dir, `dpkg-deb -Znone --build "$1" "$2" >&2; cat "$2"`, tree, file)
	m.indexes[suite] += fmt.Sprintf("%sFilename: %s\nSize: %d\nSHA256: %x\n\n", control, file, len(deb), sha256.Sum256(deb))
	m.sign(suite, "old", "")
	return filepath.Join(m.dir, file)
}

// sign publishes a suite, with further fields.
func (m *mirror) sign(suite, key, fields string) {
	const name = "main/binary-amd64/Packages"
	dir, index := filepath.Join(m.dir, "dists", suite), []byte(m.indexes[suite])
	write(m.T, filepath.Join(dir, name), index)
	write(m.T, dir+"/text", fmt.Appendf(nil, "Suite: %s\nDate: Sat, 01 Jan 2000 00:00:00 UTC\n%sArchitectures: amd64\nComponents: main\nSHA256:\n %x %d %s\n",
		suite, fields, sha256.Sum256(index), len(index), name))
	shell(m.T, dir, `gpg --homedir "$1" --local-user $2@test --clearsign <text >InRelease`, string(m.signer), key)
}

// kernel is one of Debian's, with the one module "driver".
type kernel struct {
	release string
	// compressor is the command for the kernel, and module says where the driver is:
	// "xz", "zst", "built in" or "absent".
	compressor, module string
	// split packs it as Debian does after release 13.
	split bool
}

func (k kernel) elf() string { return "\x7fELF of " + k.release }

func (k kernel) bzImage(t *testing.T) []byte {
	payload := shell(t, "/", `printf %s "$1" | $2`, k.elf(), k.compressor)
	if k.compressor != "gzip" {
		payload = binary.LittleEndian.AppendUint32(payload, uint32(len(k.elf())))
	}
	header := make([]byte, 1024)
	header[0x1f1] = 1
	binary.LittleEndian.PutUint32(header[0x24c:], uint32(len(payload)))
	return append(append(header, payload...), "the rest"...)
}

// addKernel returns the path of its last package.
func (m *mirror) addKernel(suite string, k kernel) string {
	dir := "usr/lib/modules/" + k.release + "/"
	modules := map[string][]byte{dir + "modules.order": nil, dir + "modules.builtin": nil, dir + "modules.builtin.modinfo": nil}
	switch k.module {
	case "built in":
		modules[dir+"modules.builtin"] = []byte("kernel/driver.ko\n")
	case "xz", "zst":
		modules[dir+"kernel/driver.ko."+k.module] = shell(m.T, m.TempDir(), `echo 'int driver;' | gcc -c -x c -o ko -; $1 <ko`, strings.Replace(k.module, "zst", "zstd", 1))
	}
	config, copyright := []byte("CONFIG_MODULE_DECOMPRESS=y\n"), "usr/share/doc/linux/copyright"
	m.add(suite, "linux-headers-"+k.release, map[string][]byte{"boot/config": nil})
	if k.split {
		m.add(suite, "linux-image-"+k.release, nil)
		m.add(suite, "linux-base-"+k.release, map[string][]byte{dir + "config": config, copyright: nil})
		m.add(suite, "linux-binary-unsigned-"+k.release, map[string][]byte{dir + "vmlinuz": nil})
		m.add(suite, "linux-binary-"+k.release, map[string][]byte{dir + "vmlinuz": k.bzImage(m.T)})
		return m.add(suite, "linux-modules-"+k.release, modules)
	}
	modules["boot/vmlinuz-"+k.release], modules["boot/config-"+k.release], modules[copyright] = k.bzImage(m.T), config, nil
	return m.add(suite, "linux-image-"+k.release, modules)
}

package hostbundle

import (
	"encoding/json"
	"errors"
	"fmt"
	"io/fs"
	"os"
	"path/filepath"
	"runtime"
	"slices"
	"strings"

	"github.com/opencontainers/runtime-spec/specs-go"
	"golang.org/x/sys/unix"

	"github.com/csbx/csbx/pkg/internal/bundle"
)

const (
	rootName = "rootfs"
	hostname = "csbx"
)

// toolchainPaths are all that the container sees of the host's system. On
// most hosts, all but /usr and those in /etc are symlinks into /usr.
var toolchainPaths = []string{"/usr", "/bin", "/sbin", "/lib", "/lib32", "/lib64", "/libx32", "/etc/alternatives", "/etc/ld.so.cache"}

// certificatePaths are where distributions keep the CAs that they trust. The
// directories above some of them hold private keys too.
var certificatePaths = []string{
	"/etc/ssl/certs", "/etc/ssl/cert.pem", "/etc/ssl/ca-bundle.pem", "/etc/ca-certificates/extracted", "/var/lib/ca-certificates",
	"/etc/pki/ca-trust/extracted", "/etc/pki/tls/cert.pem", "/etc/pki/tls/certs/ca-bundle.crt",
}

const resolvConf = "/etc/resolv.conf"

// localSettings is an /etc that lies within the toolchain.
const localSettings = "/usr/local/etc"

// Dir is where every command's bundle lies, each in its own mount namespace.
// No other container has its bundle there.
func Dir(dataDir string) string { return filepath.Join(dataDir, "do") }

// isPrivate reports whether dir is, or holds, a home directory or the system's
// settings. Starting a command there is no sign of a wish to share them.
func isPrivate(dir string, homes ...string) bool {
	return slices.Contains(append(homes, "/", "/etc", "/home", "/root"), dir) || filepath.Dir(dir) == "/home"
}

// enter moves the calling goroutine, for good, to a thread with a mount
// namespace of its own, in which dir holds the command's bundle. The bundle
// goes with the last process there, so even a killed run leaves nothing.
func (c *layout) enter(dir string) error {
	runtime.LockOSThread()
	if err := unix.Unshare(unix.CLONE_NEWNS); err != nil {
		return fmt.Errorf("make a mount namespace, which takes root: %w", err)
	}
	// The root's modes must not depend on the caller's umask.
	defer unix.Umask(unix.Umask(0))
	if err := unix.Mount("", "/", "", unix.MS_REC|unix.MS_SLAVE, ""); err != nil {
		return fmt.Errorf("detach the mount namespace: %w", err)
	}
	if err := os.MkdirAll(dir, 0o700); err != nil {
		return err
	}
	if err := unix.Mount("bundle", dir, "tmpfs", unix.MS_NODEV, "mode=700"); err != nil {
		return fmt.Errorf("mount a tmpfs on %s: %w", dir, err)
	}
	root := filepath.Join(dir, rootName)
	if err := c.makeRoot(root); err != nil {
		return fmt.Errorf("make the container's root: %w", err)
	}
	paths := toolchainPaths
	if c.Online {
		paths = slices.Concat(paths, certificatePaths)
		// A host with no such file asks localhost, and so then does the container.
		host, _ := os.ReadFile(resolvConf)
		if err := os.WriteFile(root+resolvConf, nameServers(string(host)), 0o644); err != nil {
			return err
		}
	}
	toolchain, err := linkToolchain(root, paths)
	if err != nil {
		return fmt.Errorf("share the host's toolchain: %w", err)
	}
	config, err := json.Marshal(c.spec(toolchain))
	if err != nil {
		return err
	}
	return os.WriteFile(filepath.Join(dir, "config.json"), config, 0o600)
}

func (c *layout) makeRoot(root string) error {
	passwd, group := "root:x:0:0::/tmp:/bin/sh\n", "root:x:0:\n"
	if c.User.UID != 0 {
		passwd += fmt.Sprintf("user:x:%d:%d::/tmp:/bin/sh\n", c.User.UID, c.User.GID)
		group += fmt.Sprintf("user:x:%d:\n", c.User.GID)
	}
	work := filepath.Join(root, WorkDir)
	err := errors.Join(
		os.MkdirAll(filepath.Join(root, "etc"), 0o755),
		os.WriteFile(filepath.Join(root, "etc/passwd"), []byte(passwd), 0o644),
		os.WriteFile(filepath.Join(root, "etc/group"), []byte(group), 0o644),
		os.WriteFile(filepath.Join(root, "etc/hosts"), []byte("127.0.0.1 localhost "+hostname+"\n::1 localhost\n"), 0o644),
		os.Mkdir(filepath.Join(root, "tmp"), fs.ModeSticky|0o777),
		os.Mkdir(work, 0o755),
		os.Chown(work, int(c.User.UID), int(c.User.GID)),
	)
	if err != nil || c.Dir == "" {
		return err
	}
	// As a part of the root, and not a mount of the spec's, the directory is under
	// the overlay. What is mounted below it stays out.
	if err := unix.Mount(c.Dir, work, "", unix.MS_BIND, ""); err != nil {
		return fmt.Errorf("bind %s: %w", c.Dir, err)
	}
	return nil
}

// nameServers returns only those lines of a resolv.conf. A search list would
// tell of the host's network, and make denied names of allowed ones.
func nameServers(conf string) (kept []byte) {
	for line := range strings.Lines(conf) {
		// An address with a zone names an interface that the guest lacks.
		if fields := strings.Fields(line); len(fields) >= 2 && fields[0] == "nameserver" && !strings.Contains(fields[1], "%") {
			kept = fmt.Appendln(kept, fields[0], fields[1])
		}
	}
	return kept
}

// linkToolchain copies the symlinks and files among paths into root, and
// returns read-only mounts for the directories. Both show only what any user may read.
func linkToolchain(root string, paths []string) (mounts []specs.Mount, err error) {
	for _, path := range paths {
		info, err := os.Lstat(path)
		if err == nil {
			err = os.MkdirAll(root+filepath.Dir(path), 0o755)
		}
		switch {
		case errors.Is(err, fs.ErrNotExist):
			continue
		case err != nil:
		case info.IsDir():
			mounts = append(mounts, specs.Mount{Type: "bind", Source: path, Destination: path, Options: []string{"rbind", "ro", bundle.PublicOption}})
		case info.Mode().IsRegular() && info.Mode()&0o004 == 0:
		case info.Mode().IsRegular():
			var data []byte
			if data, err = os.ReadFile(path); err == nil {
				err = os.WriteFile(root+path, data, 0o644)
			}
		default:
			var target string
			if target, err = os.Readlink(path); err == nil {
				err = os.Symlink(target, root+path)
			}
		}
		if err != nil {
			return nil, err
		}
	}
	// Covered on the host, so that not even the guest's kernel can read it.
	if info, err := os.Lstat(localSettings); err == nil && info.IsDir() {
		if err := unix.Mount("empty", localSettings, "tmpfs", unix.MS_RDONLY, "mode=755"); err != nil {
			return nil, fmt.Errorf("cover %s: %w", localSettings, err)
		}
	}
	return mounts, nil
}

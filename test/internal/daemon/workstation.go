package daemon

import (
	"context"
	"fmt"
	"os"
	"os/exec"
	"testing"

	"github.com/csbx/csbx/test/internal/fixture"
)

// Workstation is a host as a new user has it: with engines, and nothing of csbx. Its
// /usr and /opt are throw-away overlays too, so packages can be installed. Its
// ordinary user, "reader", may use sudo and Docker.
type Workstation struct {
	*Host
	// Home is the user's directory, project/ in Dir. As on Debian, no other user may enter it.
	Home string
}

// NewWorkstation installs the named directories of the cache's engines/.
func NewWorkstation(t testing.TB, engines ...string) *Workstation {
	t.Helper()
	h := NewHost(t)
	w := &Workstation{h, h.Dir + "/project"}
	w.Env = []string{"HOME=" + w.Dir, "PATH=/run/bin:/usr/local/bin:/usr/sbin:/usr/bin:/sbin:/bin"}
	w.Must(t, "sh", "-ec", `
		for dir in usr opt var/log var/cache; do
			mkdir -p .host/$dir/upper .host/$dir/work
			mount -t overlay -o lowerdir=/$dir,upperdir=$PWD/.host/$dir/upper,workdir=$PWD/.host/$dir/work overlay /$dir
		done
		rm -f /usr/bin/csbx-runtime /usr/local/bin/csbx-runtime
		mkdir -p /var/lib/apt/lists/partial
		groupadd --force docker
		useradd --groups docker --no-log-init --no-create-home --home-dir "$0" reader
		echo 'reader ALL=(ALL) NOPASSWD: ALL' >/etc/sudoers.d/reader
		install -d -m 0700 -o reader -g reader "$0"`, w.Home)
	for _, name := range engines {
		w.Lend(t, Cached(t, "engines/"+name), "/opt/"+name)
		w.Must(t, "sh", "-ec", `find /opt/$0/usr/*bin/* -exec ln -sft /usr/bin {} +`, name)
	}
	// The host's /var/lib starts empty.
	fixture.OnHost(t, "cp", "-a", "/var/lib/dpkg", w.Path("/var/lib/"))
	if dir := os.Getenv("CSBX_FIRECRACKER_DIR"); dir != "" {
		w.WriteFile(t, "/etc/csbx/config.toml", fmt.Sprintf("firecracker_dir = %q\n", dir))
	}
	return w
}

// Lend mounts a directory of the machine read-only, since its own path may be closed to the user.
func (w *Workstation) Lend(t testing.TB, dir, at string) {
	t.Helper()
	w.Must(t, "sh", "-ec", `mkdir -p "$1"; mount --bind -o ro "$0" "$1"`, dir, at)
}

// AsUser returns a command that the user runs, in Home.
func (w *Workstation) AsUser(ctx context.Context, args ...string) *exec.Cmd {
	become := []string{"setpriv", "--reuid", "reader", "--regid", "reader", "--init-groups", "--reset-env", "env", "--chdir", w.Home}
	return w.Command(ctx, append(become, args...)...)
}

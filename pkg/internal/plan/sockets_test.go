package plan

import (
	"errors"
	"fmt"
	"os"
	"path/filepath"
	"strings"
	"testing"

	"github.com/opencontainers/runtime-spec/specs-go"
	"golang.org/x/sys/unix"

	"github.com/csbx/csbx/pkg/internal/bundle"
	"github.com/csbx/csbx/pkg/internal/settings"
)

// hostWithSockets returns a host whose root is a folder with sockets and links in it.
func hostWithSockets(t *testing.T, host Host) Host {
	top, err := filepath.EvalSymlinks(t.TempDir())
	for _, dir := range []string{"bundle/rootfs", "run", "var", "many", "tmp/ssh-a", "tmp/ssh-b"} {
		err = errors.Join(err, os.MkdirAll(filepath.Join(top, dir), 0o755))
	}
	for name := range strings.FieldsSeq("run/engine.sock run/agent.9 tmp/ssh-a/agent.1 tmp/ssh-a/other many/1 many/2 many/3 many/4 many/5 many/6 many/7 many/8 many/9") {
		err = errors.Join(err, unix.Mknod(filepath.Join(top, name), unix.S_IFSOCK|0o600, 0))
	}
	for link, target := range map[string]string{"var/run": "../run", "tmp/ssh-b/agent.2": "../../run/engine.sock", "tmp/ssh-c": "../run", "alias": "tmp/ssh-a/agent.1"} {
		err = errors.Join(err, os.Symlink(target, filepath.Join(top, link)))
	}
	check(t, errors.Join(err, os.WriteFile(top+"/tmp/ssh-a/agent.txt", nil, 0o600)))
	host.Inspect = func(path string) (bundle.Source, error) { return bundle.LocalHost().Inspect(top + path) }
	host.RealPath = func(path string) (string, error) {
		resolved, err := filepath.EvalSymlinks(top + path)
		return filepath.Join("/", strings.TrimPrefix(resolved, top)), err
	}
	host.Glob = func(pattern string) ([]string, error) {
		paths, err := filepath.Glob(top + pattern)
		for i := range paths {
			paths[i] = strings.TrimPrefix(paths[i], top)
		}
		return paths, err
	}
	return host
}

func TestOnlyListedSocketsAreForwarded(t *testing.T) {
	const agents, unlisted = "/tmp/ssh-*/agent.*", "refuses connections: it is not in forward_sockets"
	host := hostWithSockets(t, input(settings.Settings{}).Host)
	for name, c := range map[string]struct {
		listed, source, annotation string
		// want has each socket's path and its place in the mount. says is in the notes or the error.
		want, says string
	}{
		"by default":                 {source: "/run/engine.sock", says: unlisted},
		"listed":                     {listed: "/run/engine.sock", source: "/run/engine.sock", want: "/run/engine.sock@"},
		"listed in /var/run":         {listed: "/var/run/engine.sock", source: "/run/engine.sock", want: "/run/engine.sock@"},
		"mounted from /var/run":      {listed: "/run/engine.sock", source: "/var/run/engine.sock", want: "/run/engine.sock@"},
		"by a pattern":               {listed: agents, source: "/tmp/ssh-a/agent.1", want: "/tmp/ssh-a/agent.1@"},
		"mounted by a link":          {listed: agents, source: "/alias", want: "/tmp/ssh-a/agent.1@"},
		"a neighbour":                {listed: agents, source: "/tmp/ssh-a/other", says: unlisted},
		"a listed link":              {listed: agents + " /tmp/ssh-b/agent.2", source: "/tmp/ssh-b/agent.2", says: "/run/engine.sock is mounted on /m but " + unlisted},
		"a listed link to a folder":  {listed: agents, source: "/tmp/ssh-c/agent.9", says: unlisted},
		"in a folder":                {listed: agents + " /tmp/*/agent.1 /run/*", source: "/tmp", want: "/tmp/ssh-a/agent.1@ssh-a/agent.1"},
		"in a folder in /var/run":    {listed: "/var/run/engine.sock", source: "/var/run", want: "/run/engine.sock@engine.sock"},
		"listed, but not mounted":    {listed: agents, source: "/run"},
		"too many":                   {listed: "/many/*", source: "/many", says: "the limit is 8"},
		"under a profile":            {listed: agents, source: "/alias", annotation: "io.csbx.profile=c-build", says: "not hold under a profile"},
		"a folder under a profile":   {listed: agents, source: "/tmp", annotation: "io.csbx.profile=c-build"},
		"asked for by an annotation": {source: "/alias", annotation: "io.csbx.forward_sockets=" + agents, says: "unknown annotation"},
	} {
		t.Run(name, func(t *testing.T) {
			in := input(settings.Settings{ForwardSockets: strings.Fields(c.listed)})
			in.Host, in.Spec.Mounts = host, []specs.Mount{{Type: "bind", Source: c.source, Destination: "/m"}}
			if key, value, ok := strings.Cut(c.annotation, "="); ok {
				in.Spec.Annotations = map[string]string{key: value}
			}
			p, err := New(in)
			got, says := "", fmt.Sprint(err)
			if err == nil {
				says = strings.Join(p.Notes, "\n")
				for _, socket := range p.Sockets {
					got += socket.Path + "@" + socket.Below
					if _, shared := p.Shares[socket.Mount]; shared != (socket.Below != "") || socket.Mode != 0o600 {
						t.Errorf("%+v: its mount is shared: %t", socket, shared)
					}
				}
			}
			if got != c.want || !strings.Contains(says, c.says) || c.says == "" && says != "" {
				t.Errorf("forwards %q, and says %q", got, says)
			}
		})
	}
}

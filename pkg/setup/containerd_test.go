package setup

import (
	"encoding/binary"
	"encoding/json"
	"fmt"
	"net"
	"net/http"
	"os"
	"path/filepath"
	"strings"
	"testing"
	"time"

	"google.golang.org/protobuf/encoding/protowire"

	"github.com/csbx/csbx/pkg/internal/engine"
	"github.com/csbx/csbx/pkg/internal/kube"
)

func TestConfigFlag(t *testing.T) {
	for args, want := range map[string]string{
		"containerd":                          engine.ContainerdConfig,
		"containerd --log-level debug":        engine.ContainerdConfig,
		"containerd -c /a.toml -a /b.sock":    "/a.toml",
		"containerd --config /a.toml":         "/a.toml",
		"containerd --root=/b --config=etc/a": "/etc/a",
	} {
		if got := configFlag(strings.Fields(args)); got != want {
			t.Errorf("%s reads %s, not %s", args, want, got)
		}
	}
}

func TestServiceOfACgroup(t *testing.T) {
	for cgroup, want := range map[string]string{
		"0::/system.slice/containerd.service\n":                        "containerd.service",
		"0::/../../system.slice/k3s-agent.service\n":                   "k3s-agent.service",
		"2:cpu:/a.service\n1:name=systemd:/system.slice/k3s.service\n": "k3s.service",
		"0::/user.slice/user@0.service/app.slice/a.scope\n":            "",
		"0::/\n": "",
	} {
		if got := serviceOf(cgroup); got != want {
			t.Errorf("%q is in %q, not %q", cgroup, want, got)
		}
	}
}

// serveCRI answers Status with the handlers in the file at path. Without that file, CRI is off.
func serveCRI(t *testing.T, path string) kube.CRI {
	dir, err := os.MkdirTemp("", "cri") // A socket's path is short.
	must(t, err)
	t.Cleanup(func() { os.RemoveAll(dir) })
	listener, err := net.Listen("unix", dir+"/socket")
	must(t, err)
	server := &http.Server{Protocols: new(http.Protocols), Handler: http.HandlerFunc(func(w http.ResponseWriter, _ *http.Request) {
		text, err := os.ReadFile(path)
		if err != nil {
			w.Header().Set("Grpc-Status", "12")
			return
		}
		handlers, _ := engine.DumpedHandlers(text)
		runtimes := map[string]map[string]string{}
		for name, shim := range handlers {
			runtimes[name] = map[string]string{"runtimePath": shim}
		}
		encoded, _ := json.Marshal(runtimes)
		entry := protowire.AppendString([]byte("\x0a\x06config\x12"), fmt.Sprintf(`{"containerd": {"runtimes": %s}}`, encoded))
		reply := protowire.AppendBytes([]byte{0x12}, entry)
		_, _ = w.Write(append(binary.BigEndian.AppendUint32([]byte{0}, uint32(len(reply))), reply...))
		w.Header().Set(http.TrailerPrefix+"Grpc-Status", "0")
	})}
	server.Protocols.SetUnencryptedHTTP2(true)
	go server.Serve(listener) //nolint:errcheck // It ends when it is closed.
	t.Cleanup(func() { server.Close() })
	return kube.CRI(dir + "/socket")
}

func TestReconfigure(t *testing.T) {
	const (
		old         = "version = 3\n"
		goodDump    = `cat "$2"`
		goodUnit    = "MainPID=7 KillMode=process"
		goodRestart = "cp $config $root/loaded"
		ifChanged   = "if grep -q csbx $config; then "
	)
	for name, test := range map[string]struct {
		dump, unit, restart string
		edited              bool
		// first and second are parts of the errors of two runs.
		first, second string
		restarts      int
		changed       bool
	}{
		"all is well":        {dump: goodDump, unit: goodUnit, restart: goodRestart, restarts: 1, changed: true},
		"it cannot be read":  {dump: "echo bad key >&2; false", first: "bad key", second: "is untouched"},
		"it is overridden":   {dump: "echo version = 3", first: "overrides the change", second: "is untouched"},
		"it does not start":  {dump: goodDump, unit: goodUnit, restart: ifChanged + "exit 1; fi", first: "exit status 1", second: "to try again", restarts: 2},
		"CRI fails":          {dump: goodDump, unit: goodUnit, restart: goodRestart + ";" + ifChanged + "rm $root/loaded; fi", first: "CRI plugin", second: "to try again", restarts: 2},
		"another file holds": {dump: goodDump, unit: goodUnit, restart: "true", first: "lacks csbx's handler", second: "to try again", restarts: 2},
		"an unloaded edit":   {dump: goodDump, unit: goodUnit, edited: true, first: "has not loaded", second: "restart containerd", changed: true},
		"another's service":  {dump: goodDump, unit: "MainPID=8 KillMode=process", first: "not the main process", second: "restart containerd", changed: true},
		"it would end pods":  {dump: goodDump, unit: "MainPID=7 KillMode=mixed", first: "KillMode", second: "restart containerd", changed: true},
	} {
		t.Run(name, func(t *testing.T) {
			h := newHost(t, "", "/opt/csbx/current/bin", files{containerdFile: old, "loaded": old, "restarts": ""})
			config := filepath.Join(h.Root, containerdFile)
			h.write(files{
				"engines/containerd": "#!/bin/sh\n" + test.dump,
				"engines/systemctl": fmt.Sprintf("#!/bin/sh\nroot=%q config=%q\ncase $1 in show) echo %s;; restart) echo >>$root/restarts; %s\n;; esac",
					h.Root, config, test.unit, test.restart),
			})
			t.Setenv("PATH", h.Path[0]+":"+os.Getenv("PATH"))
			d := &containerd{
				socket: serveCRI(t, h.Root+"/loaded"), engine: h.Containerd(engine.ContainerdConfig),
				program: h.Path[0] + "/containerd", config: config, owner: 7, unit: "containerd.service",
			}
			if test.edited {
				must(t, os.Chtimes(string(d.socket), time.Time{}, time.Unix(1, 0)))
			}
			for _, want := range []string{test.first, test.second} {
				plan, err := d.engine.Register(false)
				must(t, err)
				d.loaded, err = d.socket.Config(t.Context())
				must(t, err)
				n := h.node(false)
				if err := n.reconfigure(t.Context(), d, plan, n.allHandlers); (err == nil) != (want == "") || !strings.Contains(fmt.Sprint(err), want) {
					t.Errorf("got %v, want %q", err, want)
				}
			}
			restarts, err := os.ReadFile(h.Root + "/restarts")
			must(t, err)
			if changed := h.read()[containerdFile] != old; changed != test.changed || len(restarts) != test.restarts {
				t.Errorf("changed: %t, restarts: %d", changed, len(restarts))
			}
		})
	}
}

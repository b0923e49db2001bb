package daemon

import (
	"fmt"
	"os"
	"strings"
	"testing"

	"github.com/csbx/csbx/test/internal/fixture"
)

// StartSystemd turns the host's first process into systemd, with D-Bus and no
// other service. What it starts later gets the host's CSBX_ variables.
func (h *Host) StartSystemd(t testing.TB) {
	t.Helper()
	if !fixture.InLab() {
		t.Fatal("systemd changes kernel settings that no namespace holds, so it may run only in the lab host")
	}
	settings, log := "[Manager]\nDefaultTimeoutStartSec=infinity\n", h.Dir+"/services.log"
	for _, variable := range h.Env {
		if strings.HasPrefix(variable, "CSBX_") {
			settings += fmt.Sprintf("DefaultEnvironment=%q\n", variable)
		}
	}
	h.Must(t, "sh", "-ec", `
		rm -rf /etc/systemd/system/* /etc/fstab /etc/hostname
		for dir in /lib/systemd/system/*.wants /lib/systemd/system-generators; do mount -t tmpfs none $dir; done
		rm -f /etc/machine-id; systemd-machine-id-setup`)
	h.WriteFile(t, "/etc/systemd/system.conf", settings)
	h.WriteFile(t, "/etc/systemd/system/service.d/log.conf", "[Service]\nStandardOutput=append:"+log+"\n")
	h.WriteFile(t, log, "")
	t.Cleanup(func() {
		if t.Failed() {
			t.Logf("the services' last complaints:\n%s", complaints(fixture.ReadFile(t, log)))
		}
	})
	// An orderly halt would stop every process for a moment. An nsenter whose
	// child stops does so too, and then keeps the namespace from ending.
	first, err := os.FindProcess(h.pid)
	fixture.Check(t, err)
	t.Cleanup(func() { fixture.Check(t, first.Kill()) })
	_, err = fmt.Fprintln(h.input, "systemd")
	fixture.Check(t, err)
	Eventually(t, "systemd to answer on D-Bus", func() bool { return h.Run(t, "", "busctl", "status", "org.freedesktop.systemd1").Status == 0 })
}

package firecracker

import (
	"context"
	"errors"
	"fmt"
	"io"
	"net"
	"net/http"
	"slices"
	"strings"

	"github.com/firecracker-microvm/firecracker-go-sdk/client/models"
	"github.com/firecracker-microvm/firecracker-go-sdk/client/operations"
	openapi "github.com/go-openapi/runtime/client"
	"github.com/go-openapi/strfmt"

	"github.com/csbx/csbx/pkg/internal/vmm"
	"github.com/csbx/csbx/pkg/protocol"
)

// MinimumVersion is the oldest Firecracker that csbx runs. Older ones have
// known ways out of the jail or the VM (CVE-2026-1386, CVE-2026-5747).
const MinimumVersion = "1.16.1"

// api is Firecracker's API: the SDK's client, and the calls that the SDK lacks.
// Its Machine type is left out, which polls, and forwards signals to the VMM.
type api struct {
	http *http.Client
	ops  *operations.Client
}

func newAPI(dial func(ctx context.Context, name string) (*net.UnixConn, error)) *api {
	client := &http.Client{Transport: &http.Transport{
		MaxConnsPerHost: 1,
		DialContext:     func(ctx context.Context, _, _ string) (net.Conn, error) { return dial(ctx, apiName) },
	}}
	transport := openapi.NewWithClient("localhost", "/", []string{"http"}, client)
	return &api{http: client, ops: operations.New(transport, strfmt.Default)}
}

func (a *api) close() { a.http.CloseIdleConnections() }

func (a *api) version(ctx context.Context) (string, error) {
	answer, err := a.ops.GetFirecrackerVersion(operations.NewGetFirecrackerVersionParamsWithContext(ctx))
	if err != nil {
		return "", explain("ask for Firecracker's version", err)
	}
	if answer.Payload == nil || answer.Payload.FirecrackerVersion == nil {
		return "", errors.New("this Firecracker does not tell its version")
	}
	return *answer.Payload.FirecrackerVersion, nil
}

func (a *api) checkVersion(ctx context.Context) error {
	version, err := a.version(ctx)
	if err != nil {
		return err
	}
	return CheckVersion(version)
}

// CheckVersion refuses a Firecracker that is older than [MinimumVersion].
func CheckVersion(version string) error {
	if CompareVersions(version, MinimumVersion) < 0 {
		return fmt.Errorf("this Firecracker is version %q; install %s or later", version, MinimumVersion)
	}
	return nil
}

// CompareVersions orders versions such as 1.16.1 and v1.17.0-dev by their three
// numbers. A malformed one is the oldest.
func CompareVersions(a, b string) int {
	parse := func(version string) []int {
		n := make([]int, 3)
		if _, err := fmt.Sscanf(strings.TrimPrefix(version, "v"), "%d.%d.%d", &n[0], &n[1], &n[2]); err != nil {
			return nil
		}
		return n
	}
	return slices.Compare(parse(a), parse(b))
}

// addBalloon lets the guest hand the memory that it frees back to the host.
func (a *api) addBalloon(ctx context.Context) error {
	return a.send(ctx, http.MethodPut, "/balloon", `{"amount_mib":0,"deflate_on_oom":false,"free_page_reporting":true}`)
}

// saveSnapshot pauses the VM. kind is Full or Diff, and the others are names in the jail.
func (a *api) saveSnapshot(ctx context.Context, kind, state, memory string) error {
	if err := a.send(ctx, http.MethodPatch, "/vm", `{"state":"Paused"}`); err != nil {
		return err
	}
	return a.send(ctx, http.MethodPut, "/snapshot/create", fmt.Sprintf(`{"snapshot_type":%q,"snapshot_path":%q,"mem_file_path":%q}`, kind, state, memory))
}

// loadSnapshot asks for the log of dirty pages again, since no snapshot holds that setting.
func (a *api) loadSnapshot(ctx context.Context) error {
	return a.send(ctx, http.MethodPut, "/snapshot/load", fmt.Sprintf(
		`{"snapshot_path":%q,"mem_backend":{"backend_type":"File","backend_path":%q},"track_dirty_pages":true,"resume_vm":true}`,
		vmm.StateFile, vmm.MemoryFile))
}

func (a *api) send(ctx context.Context, method, path, body string) error {
	const maxAnswer = 1024
	request, err := http.NewRequestWithContext(ctx, method, "http://localhost"+path, strings.NewReader(body))
	if err != nil {
		return err
	}
	request.Header.Set("Content-Type", "application/json")
	response, err := a.http.Do(request)
	if err != nil {
		return err
	}
	defer response.Body.Close()
	if response.StatusCode == http.StatusNoContent {
		return nil
	}
	answer, _ := io.ReadAll(io.LimitReader(response.Body, maxAnswer))
	return fmt.Errorf("%s %s: %s", method, path, protocol.Printable(string(answer), maxAnswer))
}

// explain reduces an error of the SDK to Firecracker's own message.
func explain(action string, err error) error {
	if err == nil {
		return nil
	}
	var refusal interface{ GetPayload() *models.Error }
	if errors.As(err, &refusal) && refusal.GetPayload() != nil {
		return fmt.Errorf("%s: %s", action, refusal.GetPayload().FaultMessage)
	}
	return fmt.Errorf("%s: %w", action, err)
}

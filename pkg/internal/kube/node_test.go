package kube

import (
	"encoding/pem"
	"errors"
	"fmt"
	"io"
	"net/http"
	"net/http/httptest"
	"strings"
	"testing"
	"testing/fstest"
)

func TestSetLabel(t *testing.T) {
	const patch = `[{"op":"test","path":"/metadata/labels/want","value":"true"},{"op":"add","path":"/metadata/labels/state","value":"ready"}]`
	for status, final := range map[int]bool{http.StatusOK: false, http.StatusUnprocessableEntity: true, http.StatusServiceUnavailable: false} {
		server := httptest.NewTLSServer(http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) {
			body, _ := io.ReadAll(r.Body)
			if got := fmt.Sprintln(r.Method, r.URL, r.Header.Get("Authorization"), string(body)); got != "PATCH /api/v1/nodes/one Bearer renewed "+patch+"\n" {
				t.Errorf("the request is %s", got)
			}
			http.Error(w, `{"message": "the reason"}`, status)
		}))
		defer server.Close()
		account := fstest.MapFS{"ca.crt": {Data: pem.EncodeToMemory(&pem.Block{Type: "CERTIFICATE", Bytes: server.Certificate().Raw})}}
		node, err := newNode(server.Listener.Addr().String(), "one", account)
		if err != nil {
			t.Fatal(err)
		}
		account["token"] = &fstest.MapFile{Data: []byte("renewed\n")}
		err = node.SetLabel(t.Context(), Label{"state", "ready"}, Label{"want", "true"})
		if (status == http.StatusOK) == strings.Contains(fmt.Sprint(err), "the reason") || errors.Is(err, ErrRefused) != final {
			t.Errorf("status %d gives %v", status, err)
		}
	}
}

// Package kube makes the three requests that the installer's pod needs of
// Kubernetes and of CRI. Their client libraries would slow the start of every
// subcommand, and so of every container.
package kube

import (
	"bytes"
	"context"
	"crypto/tls"
	"crypto/x509"
	"encoding/json"
	"errors"
	"fmt"
	"io"
	"io/fs"
	"net"
	"net/http"
	"net/url"
	"os"
	"time"
)

const (
	accountDir     = "/var/run/secrets/kubernetes.io/serviceaccount"
	requestTimeout = 30 * time.Second
)

// ErrRefused marks an answer that asking again will not change.
var ErrRefused = errors.New("refused")

// Label is one of a node's. Its key has no slash.
type Label struct{ Key, Value string }

// Node is a Node object in the API server.
type Node struct {
	url    string
	client *http.Client
	// account is read for each request, since the kubelet renews the token.
	account fs.FS
}

// OpenNode uses the pod's service account, also after a change of the root directory.
func OpenNode(name string) (*Node, error) {
	account, err := os.OpenRoot(accountDir)
	if err != nil {
		return nil, fmt.Errorf("--node works only in the pods of deploy/: %w", err)
	}
	return newNode(net.JoinHostPort(os.Getenv("KUBERNETES_SERVICE_HOST"), os.Getenv("KUBERNETES_SERVICE_PORT")), name, account.FS())
}

func newNode(server, name string, account fs.FS) (*Node, error) {
	certificates, err := fs.ReadFile(account, "ca.crt")
	if err != nil {
		return nil, err
	}
	roots := x509.NewCertPool()
	if !roots.AppendCertsFromPEM(certificates) {
		return nil, errors.New("the service account's ca.crt holds no certificate")
	}
	return &Node{
		url:     "https://" + server + "/api/v1/nodes/" + url.PathEscape(name),
		client:  &http.Client{Transport: &http.Transport{TLSClientConfig: &tls.Config{RootCAs: roots}}, Timeout: requestTimeout},
		account: account,
	}, nil
}

// SetLabel sets a label, if the node has the required one at that moment.
func (n *Node) SetLabel(ctx context.Context, label, required Label) error {
	type operation struct {
		Op    string `json:"op"`
		Path  string `json:"path"`
		Value string `json:"value"`
	}
	const labels = "/metadata/labels/"
	patch, err := json.Marshal([]operation{{"test", labels + required.Key, required.Value}, {"add", labels + label.Key, label.Value}})
	if err != nil {
		return err
	}
	token, err := fs.ReadFile(n.account, "token")
	if err != nil {
		return err
	}
	request, err := http.NewRequestWithContext(ctx, http.MethodPatch, n.url, bytes.NewReader(patch))
	if err != nil {
		return err
	}
	request.Header.Set("Authorization", "Bearer "+string(bytes.TrimSpace(token)))
	request.Header.Set("Content-Type", "application/json-patch+json")
	response, err := n.client.Do(request)
	if err != nil {
		return err
	}
	defer response.Body.Close()
	if response.StatusCode == http.StatusOK {
		return nil
	}
	var status struct{ Message string }
	_ = json.NewDecoder(io.LimitReader(response.Body, 64<<10)).Decode(&status) // The code alone will do.
	if response.StatusCode == http.StatusUnprocessableEntity {
		return fmt.Errorf("%w, perhaps because the node no longer has %s=%s: %s", ErrRefused, required.Key, required.Value, status.Message)
	}
	return fmt.Errorf("the API server answered %s: %s", response.Status, status.Message)
}

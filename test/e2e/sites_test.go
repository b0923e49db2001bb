package e2e

import (
	"archive/zip"
	"crypto/ecdsa"
	"crypto/elliptic"
	"crypto/rand"
	"crypto/tls"
	"crypto/x509"
	"crypto/x509/pkix"
	"encoding/pem"
	"errors"
	"io"
	"log"
	"maps"
	"net"
	"net/http"
	"os"
	"slices"
	"strings"
	"sync"
	"testing"
	"time"

	"github.com/csbx/csbx/test/internal/fixture"
)

// sites serves one.test and other.test, which share 203.0.113.1 and 2001:db8::1,
// over HTTP and HTTPS. Each has a page, a git repository, and indexes for apt
// and pip. /wait never ends. Port 22 sends a line and then waits.
type sites struct {
	// certificates is a folder like /etc/ssl/certs, which trusts them.
	certificates string

	mu sync.Mutex
	// seen has each server name and Host that has arrived.
	seen map[string]bool
}

func serveSites(t *testing.T, world netns) *sites {
	s := &sites{certificates: t.TempDir(), seen: map[string]bool{}}
	files := http.FileServer(http.Dir(siteFiles(t)))
	server := &http.Server{
		ErrorLog: log.New(io.Discard, "", 0),
		TLSConfig: &tls.Config{
			NextProtos:         []string{"h2", "http/1.1"},
			Certificates:       []tls.Certificate{s.certify(t)},
			GetConfigForClient: func(hello *tls.ClientHelloInfo) (*tls.Config, error) { s.see(hello.ServerName); return nil, nil },
		},
		Handler: http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) {
			if s.see(r.Host); r.URL.Path != "/wait" {
				files.ServeHTTP(w, r)
				return
			}
			_, _ = io.WriteString(w, "waiting\n")
			w.(http.Flusher).Flush()
			<-r.Context().Done()
		}),
	}
	t.Cleanup(func() { server.Close() })
	for port, serve := range map[string]func(net.Listener) error{
		"80":  server.Serve,
		"443": func(listener net.Listener) error { return server.ServeTLS(listener, "", "") },
		"22":  greetAndWait,
	} {
		for _, address := range []string{"203.0.113.1", "2001:db8::1"} {
			world.serve(net.JoinHostPort(address, port), serve)
		}
	}
	return s
}

func greetAndWait(listener net.Listener) error {
	for {
		conn, err := listener.Accept()
		if err != nil {
			return err
		}
		go func() {
			defer conn.Close()
			_, _ = io.WriteString(conn, "greeting\n")
			_, _ = io.Copy(io.Discard, conn)
		}()
	}
}

func (s *sites) see(name string) {
	s.mu.Lock()
	defer s.mu.Unlock()
	s.seen[name] = true
}

func (s *sites) expectOnlyOne(t *testing.T) {
	t.Helper()
	s.mu.Lock()
	defer s.mu.Unlock()
	if seen := slices.Sorted(maps.Keys(s.seen)); !slices.Equal(seen, []string{"one.test"}) {
		t.Errorf("the server was asked for %q", seen)
	}
}

func (s *sites) certify(t *testing.T) tls.Certificate {
	key, err := ecdsa.GenerateKey(elliptic.P256(), rand.Reader)
	fixture.Check(t, err)
	template := &x509.Certificate{
		Subject: pkix.Name{CommonName: "sites"}, DNSNames: []string{"one.test", "other.test"}, IsCA: true, BasicConstraintsValid: true,
		NotBefore: time.Now().Add(-time.Hour), NotAfter: time.Now().Add(24 * time.Hour),
	}
	certificate, err := x509.CreateCertificate(rand.Reader, template, template, key.Public(), key)
	fixture.Check(t, errors.Join(err, os.Chmod(s.certificates, 0o755)))
	fixture.WriteFile(t, s.certificates+"/ca-certificates.crt", string(pem.EncodeToMemory(&pem.Block{Type: "CERTIFICATE", Bytes: certificate})), 0o644)
	return tls.Certificate{Certificate: [][]byte{certificate}, PrivateKey: key}
}

func siteFiles(t *testing.T) string {
	const wheelName = "demo-1-py3-none-any.whl"
	dir := t.TempDir()
	var wheel strings.Builder
	archive := zip.NewWriter(&wheel)
	for name, content := range map[string]string{
		"METADATA": "Metadata-Version: 2.1\nName: demo\nVersion: 1\n", "WHEEL": "Wheel-Version: 1.0\n", "RECORD": "",
	} {
		file, err := archive.Create("demo-1.dist-info/" + name)
		fixture.Check(t, err)
		_, err = io.WriteString(file, content)
		fixture.Check(t, err)
	}
	fixture.Check(t, archive.Close())
	for name, content := range map[string]string{
		"page": "hello\n", "Packages": "Package: demo\nVersion: 1\nArchitecture: all\n",
		wheelName: wheel.String(), "simple/demo/index.html": `<!DOCTYPE html><a href="/` + wheelName + `">demo</a>`,
	} {
		fixture.WriteFile(t, dir+"/"+name, content, 0o644)
	}
	fixture.ShellIn(t, dir, `env -i PATH="$PATH" sh -ec "$1"`, `git init -q; git add page; git -c user.name=a -c user.email=a@one.test commit -qm a
		git clone -q --bare . repo; git -C repo update-server-info`)
	return dir
}

// sitesZone also has a name for an address that is the world's own.
var sitesZone = zone("one.test. A 203.0.113.1", "one.test. AAAA 2001:db8::1",
	"other.test. A 203.0.113.1", "other.test. AAAA 2001:db8::1", "near.test. A 10.0.0.1")

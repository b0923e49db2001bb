package proxy

import (
	"bufio"
	"bytes"
	"io"
	"net/http"
	"strings"
	"testing"
)

const (
	get      = "GET / HTTP/1.1\r\nHost: one.test\r\n\r\n"
	getOther = "GET / HTTP/1.1\r\nHost: other.test\r\n\r\n"
	post     = "POST / HTTP/1.1\r\nHost: one.test\r\n"
	chunked  = post + "Transfer-Encoding: chunked\r\n\r\n"
	upgrade  = "GET / HTTP/1.1\r\nHost: one.test\r\nConnection: Upgrade\r\nUpgrade: websocket\r\n\r\n"
)

// passed holds what a guest sends, and all that the site then gets.
var passed = map[string]struct{ sent, want string }{
	"two sites":         {get + strings.Replace(get, "one", "two", 1), get + strings.Replace(get, "one", "two", 1)},
	"a second request":  {get + getOther + get, get},
	"after a body":      {post + "Content-Length: 02\r\n\r\nab\r\n" + get + getOther, post + "Content-Length: 2\r\n\r\nab" + get},
	"bare line ends":    {"GET / HTTP/1.1\nhost: one.test\n\n", get},
	"a URL as target":   {"GET http://one.test HTTP/1.1\r\nHost: other.test\r\n\r\n", get},
	"a spaced field":    {"GET / HTTP/1.1\r\nHost: one.test\r\nHost : other.test\r\n\r\n", get},
	"a folded field":    {post + "A: b\r\n Host: other.test\r\n\r\n", post + "A: b Host: other.test\r\n\r\n"},
	"Host as a hop's":   {post + "Connection: Host\r\n\r\n", post + "Connection: keep-alive\r\n\r\n"},
	"two framings":      {post + "Content-Length: 3\r\nTransfer-Encoding: chunked\r\n\r\n0\r\n\r\n" + getOther, chunked + "0\r\n\r\n"},
	"chunks' additions": {chunked + "2;x=y\r\nab\r\n0\r\nHost: other.test\r\n\r\n", chunked + "2\r\nab\r\n0\r\n\r\n"},
	"a broken chunk":    {chunked + "zz\r\n" + get, chunked},
	"chunks in 1.0": {
		"POST / HTTP/1.0\r\nHost: one.test\r\nTransfer-Encoding: chunked\r\n\r\n" + getOther,
		"POST / HTTP/1.0\r\nHost: one.test\r\nConnection: close\r\n\r\n",
	},
	"a body on a GET": {
		"GET / HTTP/1.1\r\nHost: one.test\r\nContent-Length: 1\r\n\r\na",
		"GET / HTTP/1.1\r\nHost: one.test\r\nConnection: close\r\nContent-Length: 1\r\n\r\na",
	},
	"h2c":            {post + "Upgrade: h2c\r\n\r\nPRI * HTTP/2.0\r\n\r\n", post + "\r\n"},
	"a late upgrade": {get + upgrade + getOther, get + "GET / HTTP/1.1\r\nHost: one.test\r\nConnection: keep-alive\r\n\r\n"},
}

// refused holds first requests, and the name that each is reported under.
var refused = map[string]string{
	getOther: "other.test",
	"GET http://other.test/ HTTP/1.1\r\nHost: one.test\r\n\r\n":       "other.test",
	"GET http://one.test@other.test/ HTTP/1.1\r\n\r\n":                "other.test",
	"GET http:other.test HTTP/1.1\r\nHost: one.test\r\n\r\n":          "",
	"CONNECT one.test:80 HTTP/1.1\r\nHost: one.test\r\n\r\n":          "",
	"GET / HTTP/1.0\r\n\r\n":                                          "",
	"GET / HTTP/1.1\r\nHost: 192.0.2.1\r\n\r\n":                       "",
	"GET / HTTP/1.1\r\nHost: one.test:80@other.test\r\n\r\n":          "",
	"GET / HTTP/1.1\r\nHost: one.test, other.test\r\n\r\n":            "",
	post + "Host: other.test\r\n\r\n":                                 "",
	post + "A: b\rHost: other.test\r\n\r\n":                           "",
	post + "Content-Length: 1\r\nContent-Length: 2\r\n\r\n":           "",
	post + "Transfer-Encoding: gzip, chunked\r\n\r\n":                 "",
	post + "A: " + strings.Repeat("b", bufferSize) + "\r\n\r\n" + get: "",
}

func TestWhatTheSiteGets(t *testing.T) {
	for name, c := range passed {
		t.Run(name, func(t *testing.T) {
			r := newRig(t)
			guest := r.connect()
			send(guest, c.sent)
			must(0, guest.CloseWrite())
			site := r.accept()
			receiveAll(t, site, c.want)
			send(site, "the answers")
			site.Close()
			receiveAll(t, guest, "the answers")
		})
	}
}

func TestRefusedRequests(t *testing.T) {
	for sent, name := range refused {
		t.Run(sent[:min(len(sent), 70)], func(t *testing.T) {
			r := newRig(t)
			guest := r.connect()
			send(guest, sent)
			receiveAll(t, guest, forbidden)
			r.wantReport(name)
			r.wantNoDial()
		})
	}
}

func TestAClientMayWaitBeforeItsBody(t *testing.T) {
	const rest, proceed = "Content-Length: 2\r\nExpect: 100-continue\r\n\r\n", "HTTP/1.1 100 Continue\r\n\r\n"
	r := newRig(t)
	guest := r.connect()
	send(guest, post+rest)
	site := r.accept()
	receive(t, site, post+"Connection: close\r\n"+rest)
	send(site, proceed)
	receive(t, guest, proceed)
	send(guest, "ab")
	receive(t, site, "ab")
}

func TestOnlyTheServerEndsTheCheck(t *testing.T) {
	for answer, want := range map[string]string{"HTTP/1.1 101 Yes\r\n\r\n": getOther, "HTTP/1.1 200 OK\r\n\r\n": ""} {
		r := newRig(t)
		guest := r.connect()
		send(guest, upgrade+getOther)
		must(0, guest.CloseWrite())
		site := r.accept()
		receive(t, site, upgrade)
		send(site, answer)
		receiveAll(t, site, want)
		receive(t, guest, answer)
	}
}

// What is passed on must read as the same requests, for the same names.
func FuzzRequests(f *testing.F) {
	for _, c := range passed {
		f.Add(c.sent)
	}
	for sent := range refused {
		f.Add(sent[:min(len(sent), 200)])
	}
	f.Fuzz(func(t *testing.T, sent string) {
		for from, first := reader(sent), true; ; first = false {
			var out bytes.Buffer
			next, err := readRequest(from, first)
			if err != nil || next.send(&out) != nil {
				return
			}
			text := out.String()
			again := bufio.NewReader(&out)
			got, err := http.ReadRequest(again)
			if err == nil {
				_, err = io.Copy(io.Discard, got.Body)
			}
			if err != nil {
				t.Fatalf("%q cannot be read: %v", text, err)
			}
			host, _, _ := strings.Cut(got.Host, ":")
			head := strings.ReplaceAll(string(next.head), "\r\n", "")
			if _, err := again.Peek(1); err == nil || must(parseHost(host)) != next.name || got.URL.Host != "" || strings.ContainsAny(head, "\r\n") {
				t.Fatalf("%q is not one request for %s", text, next.name)
			}
		}
	})
}

package proxy

import (
	"bufio"
	"bytes"
	"errors"
	"fmt"
	"io"
	"net/http"
	"net/http/httputil"
	"strconv"
	"strings"
	"time"

	"github.com/csbx/csbx/pkg/internal/egress"
)

// errNotHTTP is for bytes whose sender would make nothing of an answer.
var errNotHTTP = fmt.Errorf("%w, and is not HTTP/1", errNameless)

const forbidden = "HTTP/1.1 403 Forbidden\r\nConnection: close\r\nContent-Type: text/plain\r\n\r\n" +
	"csbx: the egress list does not allow this request's Host at this address\n"

// serveHTTP sends the server each request as it was understood here, so that
// the two cannot differ on where one ends or whom it is for.
func (c *connection) serveHTTP() error {
	next, err := readRequest(c.fromGuest, true)
	switch err := c.admit(next.name, err); {
	case errors.Is(err, errDenied), errors.Is(err, errNameless) && !errors.Is(err, errNotHTTP):
		_, err = io.WriteString(c.guest, forbidden)
		return err
	case err != nil:
		return err
	}
	if next.upgrades {
		if err := next.send(c.peer); err != nil {
			return err
		}
		c.expect(c.peer)
		const switching = "HTTP/1.1 101"
		if status, _ := c.fromPeer.Peek(len(switching)); string(status) == switching {
			return c.relay(c.passTheRest)
		}
		return c.relay(c.passRequests)
	}
	return c.relay(func() {
		if next.send(c.peer) == nil {
			c.passRequests()
		}
	})
}

// passRequests returns at the first that is denied. That gets no answer, which
// could land within the answer to an earlier one.
func (c *connection) passRequests() {
	for {
		first, err := c.fromGuest.Peek(1)
		if err != nil {
			return
		}
		if first[0] == '\r' || first[0] == '\n' {
			_, _ = c.fromGuest.Discard(1) // Some clients end a body with a line's end.
			continue
		}
		c.expect(c.guest)
		next, err := readRequest(c.fromGuest, false)
		if c.admit(next.name, err) != nil || c.guest.SetReadDeadline(time.Time{}) != nil || next.send(c.peer) != nil {
			return
		}
	}
}

// request is one whose body has yet to be read.
type request struct {
	name    egress.Name
	head    []byte
	body    io.Reader
	chunked bool
	// upgrades says that it asks for a WebSocket.
	upgrades bool
}

// readRequest lets only a connection's first request ask for an upgrade, since
// only its answer can be found without following all that the server sends.
func readRequest(r *bufio.Reader, first bool) (request, error) {
	if err := awaitHead(r); err != nil {
		return request{}, err
	}
	parsed, err := http.ReadRequest(r)
	if err != nil || parsed.ProtoMajor != 1 || parsed.Method == http.MethodConnect {
		return request{}, errNameless
	}
	// Host is the target's, where that is a whole URL.
	host, port, hasPort := strings.Cut(parsed.Host, ":")
	target := parsed.RequestURI
	if parsed.URL.Host != "" {
		target = parsed.URL.RequestURI()
	}
	name, err := parseHost(host)
	if _, badPort := strconv.ParseUint(port, 10, 16); err != nil || hasPort && badPort != nil || target != "*" && target[0] != '/' {
		return request{}, errNameless
	}
	next := request{name: name, body: parsed.Body, chunked: len(parsed.TransferEncoding) > 0}
	// Any other protocol, such as h2c, could name hosts of its own.
	next.upgrades = first && parsed.ContentLength == 0 && strings.EqualFold(parsed.Header.Get("Upgrade"), "websocket")
	setFraming(parsed, next.upgrades)
	head := bytes.NewBuffer(fmt.Appendf(nil, "%s %s %s\r\nHost: %s\r\n", parsed.Method, target, parsed.Proto, parsed.Host))
	err = parsed.Header.Write(head) // It leaves out a field whose name is malformed.
	next.head = append(head.Bytes(), "\r\n"...)
	// The body keeps the request alive, and a map of small fields is many times their size.
	parsed.Header, parsed.Trailer = nil, nil
	return next, err
}

// setFraming writes anew the fields that say where a request and its connection end.
func setFraming(r *http.Request, upgrades bool) {
	if r.ContentLength < 0 {
		r.Header.Set("Transfer-Encoding", "chunked")
	} else if r.Header.Get("Content-Length") != "" {
		r.Header.Set("Content-Length", strconv.FormatInt(r.ContentLength, 10))
	}
	// A server that skips a body would take it for the next request.
	usual := r.Method == http.MethodPost || r.Method == http.MethodPut || r.Method == http.MethodPatch
	maySkip := r.ContentLength != 0 && (!usual || r.Header.Get("Expect") != "")
	r.Header.Del("Upgrade")
	switch {
	case upgrades:
		r.Header.Set("Upgrade", "websocket")
		r.Header.Set("Connection", "Upgrade")
	case r.Close || maySkip:
		r.Header.Set("Connection", "close")
	case r.Header.Get("Connection") != "":
		// A proxy would remove any other field that it names, even Host.
		r.Header.Set("Connection", "keep-alive")
	}
}

// send writes the head at once, as a client may await "100 Continue". It drops trailers.
func (r request) send(w io.Writer) error {
	if _, err := w.Write(r.head); err != nil || r.body == http.NoBody {
		return err
	}
	if !r.chunked {
		_, err := io.Copy(w, r.body)
		return err
	}
	chunks := httputil.NewChunkedWriter(w)
	if _, err := io.Copy(chunks, r.body); err != nil {
		return err
	}
	_, err := io.WriteString(w, "0\r\n\r\n")
	return err
}

// awaitHead returns when r has buffered a request's head, which bounds what
// net/http will read. It gives up at the first byte of another protocol.
func awaitHead(r *bufio.Reader) error {
	inMethod := true
	for size, lineStart := 1, 0; ; size++ {
		head, err := peek(r, size)
		if err != nil {
			return err
		}
		switch last := head[size-1]; {
		case last == '\n':
			line := bytes.TrimSuffix(head[lineStart:size-1], []byte("\r"))
			if lineStart == 0 && !bytes.Contains(line, []byte(" HTTP/1.")) {
				return errNotHTTP
			} else if len(line) == 0 {
				return nil
			}
			lineStart = size
		case inMethod && last == ' ':
			inMethod = false
		case inMethod && (last < 'A' || last > 'Z') && last != '-' && last != '_':
			return errNotHTTP
		}
	}
}

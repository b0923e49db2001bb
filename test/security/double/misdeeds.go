package main

import (
	"bytes"
	"encoding/binary"
	"io"
	"net"
	"os"
	"strings"

	"github.com/csbx/csbx/pkg/protocol"
)

// floodSize is well above the memory that the tests allow a helper.
const floodSize = 256 << 20

var nonsense = bytes.Repeat([]byte("\xff\x1b[2J"), 1000)

var misdeeds = map[string]func(*guest){
	"nothing":                 func(*guest) {},
	"falls silent":            func(g *guest) { g.answerWith(nil) },
	"powers off":              func(*guest) { os.Exit(0) },
	"garbles the session":     func(g *guest) { send(g.control, nonsense) },
	"garbles a notice":        func(g *guest) { send(g.stream(protocol.StreamProcess), nonsense) },
	"garbles the file stream": func(g *guest) { send(g.files, nonsense) },
	"closes the file stream":  func(g *guest) { g.files.Close() },
	"gives no status":         func(g *guest) { g.stream(protocol.StreamProcess).Close() },
	"gives status 256":        func(g *guest) { g.exit(256, 0) },
	"holds output back":       func(g *guest) { g.exit(0, 100) },
	"sends a huge answer":     func(g *guest) { g.answerOnce(answer(1, 3<<20)) },
	"sends stray answers":     func(g *guest) { g.answerWith(bytes.Repeat(answer(7, 0), 10_000)) },
	"floods pings": func(g *guest) {
		const typePing = 2
		g.deaf.Store(true)
		send(g.control, bytes.Repeat(opening(typePing, 0, 0), 100_000))
	},
	"floods streams": func(g *guest) {
		const typeData, window = 0, 256 << 10
		body := make([]byte, window)
		for i := range uint32(floodSize / window) {
			send(g.control, append(opening(typeData, 2+2*i, window), body...))
		}
	},
	"floods events": func(g *guest) {
		detail := strings.Repeat("x", 1000)
		for pid := range 10_000 {
			g.notify(protocol.Notice{Event: &protocol.Event{Kind: protocol.EventSyscall, Detail: detail, PID: pid}})
		}
	},
	"floods the console": func(*guest) {
		line := bytes.Repeat([]byte("x"), 1<<20)
		for range floodSize / len(line) {
			send(os.Stdout, line)
		}
	},
}

func send(w io.Writer, data []byte) {
	_, _ = w.Write(data) // The host may have hung up.
}

// opening is the header of a yamux frame with the SYN flag.
func opening(kind byte, stream, length uint32) []byte {
	return binary.BigEndian.AppendUint32(binary.BigEndian.AppendUint32([]byte{0, kind, 0, 1}, stream), length)
}

// answer is a ttrpc response of zeros.
func answer(call, size uint32) []byte {
	header := binary.BigEndian.AppendUint32(binary.BigEndian.AppendUint32(nil, size), call)
	return append(append(header, 2, 0), make([]byte, size)...)
}

// answerOnce answers the next call with these bytes.
func (g *guest) answerOnce(wire []byte) {
	g.onCall.Store(new(func(stream net.Conn) {
		g.onCall.Store(nil)
		send(stream, wire)
	}))
}

// answerWith answers every later call with the same bytes.
func (g *guest) answerWith(wire []byte) {
	g.onCall.Store(new(func(stream net.Conn) { send(stream, wire) }))
}

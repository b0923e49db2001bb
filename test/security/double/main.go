// Double plays a guest that has been taken over. A test installs it under
// QEMU's name, so it gets the real streams of a real monitor, and needs no VM.
//
// The kernel argument double=NAME chooses the misdeed. Most begin when the
// container's first process is sent SIGUSR1; until then the guest is honest.
package main

import (
	"context"
	"errors"
	"fmt"
	"log"
	"net"
	"os"
	"regexp"
	"strconv"
	"strings"
	"sync"
	"sync/atomic"
	"syscall"

	"github.com/containerd/ttrpc"

	"github.com/csbx/csbx/pkg/protocol"
)

type guest struct {
	misdeed        string
	control, files *os.File
	// deaf stops all reading of the control port.
	deaf atomic.Bool
	// onCall, once set, takes the streams of calls in the agent's place.
	onCall   atomic.Pointer[func(net.Conn)]
	streams  sync.Map
	attached sync.WaitGroup
}

func main() {
	g := &guest{misdeed: argument(`double=(\S+)`), control: port(protocol.PortControl), files: port(protocol.PortFiles)}
	if g.misdeed == "never boots" {
		hang()
	}
	fmt.Println(protocol.ReadyLine)
	log.Fatal(g.serve())
}

// argument finds a value in QEMU's command line.
func argument(pattern string) string {
	match := regexp.MustCompile(pattern).FindStringSubmatch(strings.Join(os.Args, " "))
	if match == nil {
		log.Fatalf("no argument matches %s", pattern)
	}
	return strings.ReplaceAll(match[1], "_", " ")
}

func port(number protocol.Port) *os.File {
	fd, _ := strconv.Atoi(argument(fmt.Sprintf(`id=port%d,fd=(\d+)`, number)))
	return os.NewFile(uintptr(fd), "port")
}

func hang() {
	for {
		_ = syscall.Pause()
	}
}

func (g *guest) Read(buffer []byte) (int, error) {
	if g.deaf.Load() {
		hang()
	}
	return g.control.Read(buffer)
}

func (g *guest) Write(buffer []byte) (int, error) { return g.control.Write(buffer) }
func (g *guest) Close() error                     { return nil }

// calls hands streams to the ttrpc server.
type calls chan net.Conn

func (c calls) Accept() (net.Conn, error) { return <-c, nil }
func (c calls) Close() error              { return nil }
func (c calls) Addr() net.Addr            { return &net.UnixAddr{} }

func (g *guest) serve() error {
	session, sessionErr := protocol.GuestSession(g)
	server, serverErr := ttrpc.NewServer()
	if err := errors.Join(sessionErr, serverErr); err != nil {
		return err
	}
	server.RegisterService(protocol.Service, &ttrpc.ServiceDesc{Methods: g.methods()})
	agent := make(calls)
	go func() { log.Fatal(server.Serve(context.Background(), agent)) }()
	g.attached.Add(4)
	go g.awaitCue()
	for {
		stream, err := session.Accept()
		if err != nil {
			hang() // The monitor must find the fault by itself.
		}
		header, _ := protocol.Read[protocol.Header](stream)
		switch onCall := g.onCall.Load(); {
		case header.Kind != protocol.StreamRPC:
			// Those of execs are left waiting.
			if _, later := g.streams.LoadOrStore(header.Kind, stream); !later {
				g.attached.Done()
			}
		case onCall != nil:
			go (*onCall)(stream)
		default:
			agent <- stream
		}
	}
}

func agree[Request any](context.Context, Request) (protocol.Empty, error) {
	return protocol.Empty{}, nil
}

func (g *guest) methods() map[string]ttrpc.Method {
	table := map[string]ttrpc.Method{}
	protocol.Hello.Handle(table, func(context.Context, protocol.HelloRequest) (protocol.HelloResponse, error) {
		switch g.misdeed {
		case "never says hello":
			hang()
		case "speaks another version":
			return protocol.HelloResponse{Version: -1}, nil
		}
		return protocol.HelloResponse{Version: protocol.Version}, nil
	})
	protocol.Create.Handle(table, func(context.Context, protocol.CreateRequest) (protocol.Warnings, error) {
		if g.misdeed == "refuses at length" {
			return protocol.Warnings{}, errors.New(strings.Repeat("\x1b[2Jno\n", 10_000))
		}
		g.attached.Wait()
		return protocol.Warnings{}, nil
	})
	protocol.ConfigureNetwork.Handle(table, agree)
	protocol.Start.Handle(table, agree)
	protocol.Exec.Handle(table, func(context.Context, protocol.ExecRequest) (protocol.Warnings, error) {
		return protocol.Warnings{}, nil
	})
	protocol.Kill.Handle(table, func(_ context.Context, request protocol.KillRequest) (protocol.Empty, error) {
		g.exit(128+request.Signal, int64(len(doneLine)))
		return protocol.Empty{}, nil
	})
	return table
}

func (g *guest) stream(kind protocol.StreamKind) net.Conn {
	stream, _ := g.streams.Load(kind)
	return stream.(net.Conn)
}

// doneLine is the process's output, and says that the misdeed is over.
const doneLine = "done\n"

func (g *guest) awaitCue() {
	g.attached.Wait()
	if _, err := protocol.Read[protocol.Command](g.stream(protocol.StreamProcess)); err == nil {
		misdeeds[g.misdeed](g)
		fmt.Fprint(g.stream(protocol.StreamStdout), doneLine)
	}
}

func (g *guest) exit(status int, stdout int64) {
	g.stream(protocol.StreamStdout).Close()
	g.stream(protocol.StreamStderr).Close()
	g.notify(protocol.Notice{Exit: &protocol.Exit{Status: status}, Sent: map[protocol.StreamKind]int64{protocol.StreamStdout: stdout}})
}

func (g *guest) notify(notice protocol.Notice) {
	_ = protocol.Write(g.stream(protocol.StreamProcess), notice) // The monitor may have hung up.
}

// This program stands in for the agent in the file server's tests, which cannot
// import guest code. It runs in a mount namespace of its own, with the relay's
// path as its argument and the stream as descriptor 3. It reads one command a
// line and answers each with a line.
package main

import (
	"bufio"
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"log"
	"net"
	"os"
	"strconv"
	"strings"
	"sync"
	"time"

	"golang.org/x/sys/unix"

	"github.com/csbx/csbx/guest/internal/share"
	"github.com/csbx/csbx/pkg/protocol/fileshare"
)

type agent struct {
	relay    *share.Relay
	refusals sync.Map
	unmounts map[string][]func() error
}

func main() {
	unix.CloseOnExec(3)
	if err := unix.Mount("tmpfs", "/run", "tmpfs", 0, ""); err != nil {
		log.Fatal(err)
	}
	a := agent{unmounts: map[string][]func() error{}}
	var err error
	a.relay, err = share.Start(os.Args[1], func(id fileshare.ExportID, pid int, _ string) { a.refusals.Store(fmt.Sprint(id), pid) })
	if err != nil {
		log.Fatal(err)
	}
	stream := os.NewFile(3, "stream")
	if err := a.relay.Attach(stream); err != nil {
		log.Fatal(err)
	}
	_ = stream.Close()
	for in := bufio.NewScanner(os.Stdin); in.Scan(); {
		if err := a.obey(strings.Split(in.Text(), "\t")); err != nil {
			fmt.Printf("%q\n", err)
		} else {
			fmt.Println("ok")
		}
	}
}

// mount takes a fileserver.Shared in JSON.
func (a *agent) mount(description, target string) error {
	var source struct {
		fileshare.Mount
		Below []fileshare.Submount
	}
	if err := json.Unmarshal([]byte(description), &source); err != nil {
		return err
	}
	tree, err := a.relay.Mount(source.Mount)
	if err != nil {
		return err
	}
	id := fmt.Sprint(source.ID)
	a.unmounts[id] = append(a.unmounts[id], func() error { return a.relay.Unmount(source.Mount, tree) })
	for _, m := range source.Below {
		below, err := a.relay.Mount(m.Mount)
		if err == nil {
			err = tree.Graft(string(below), m)
		}
		if err != nil {
			return err
		}
	}
	return unix.Mount(string(tree), target, "", unix.MS_BIND|unix.MS_REC, "")
}

func dial(path string) (*os.File, error) {
	conn, err := net.DialUnix("unix", nil, &net.UnixAddr{Net: "unix", Name: path})
	if err != nil {
		return nil, err
	}
	defer conn.Close()
	return conn.File()
}

func (a *agent) obey(args []string) error {
	ctx, cancel := context.WithTimeout(context.Background(), time.Minute)
	defer cancel()
	switch args[0] {
	case "mount":
		return a.mount(args[1], args[2])
	case "overlay":
		id, err := strconv.Atoi(args[1])
		if err == nil {
			a.relay.Overlay(fileshare.ExportID(id), args[2])
		}
		return err
	case "unmount":
		unmount := a.unmounts[args[1]][0]
		a.unmounts[args[1]] = a.unmounts[args[1]][1:]
		return unmount()
	case "sync":
		return a.relay.Sync(ctx)
	case "flush":
		return a.relay.Flush(ctx)
	case "detach":
		return a.relay.Detach()
	case "attach":
		stream, err := dial(args[1])
		if err != nil {
			return err
		}
		defer stream.Close()
		return errors.Join(a.relay.Attach(stream), a.relay.CatchUp(ctx))
	case "refused":
		if _, ok := a.refusals.Load(args[1]); !ok {
			return fmt.Errorf("no refusal on export %s", args[1])
		}
		return nil
	case "wait":
		select {
		case <-a.relay.Done():
			return nil
		case <-ctx.Done():
			return ctx.Err()
		}
	}
	return fmt.Errorf("unknown command %q", args[0])
}

package container

import (
	"bufio"
	"context"
	"errors"
	"fmt"
	"io"
	"net/netip"
	"os"
	"strings"
	"time"

	"github.com/opencontainers/runtime-spec/specs-go"
	"github.com/sirupsen/logrus"
	"golang.org/x/sys/unix"

	"github.com/csbx/csbx/pkg/internal/monitor"
	"github.com/csbx/csbx/pkg/internal/network"
	"github.com/csbx/csbx/pkg/protocol"
)

const resolvConf = "/etc/resolv.conf"

// Start runs the program of a created container.
func (c *Container) Start(ctx context.Context) error {
	err := c.change(func() error {
		if status := c.status(); status != specs.StateCreated {
			return fmt.Errorf("cannot start a container that is %s", status)
		}
		if c.record.VM != nil {
			if err := c.joinNetwork(ctx); err != nil {
				return runtimeFault{fmt.Errorf("connect the guest to its network: %w", err)}
			}
		}
		c.record.Status = specs.StateRunning
		_, err := call(ctx, c, protocol.Start, c.guestID())
		if err != nil && c.endedInGuest(ctx) {
			// A quick program's exit can take the VM away before the answer.
			return nil
		}
		return err
	})
	if err != nil {
		return err
	}
	logrus.Debug("phase: container started")
	if err := runHooks("poststart", c.record.Hooks.Poststart, c.ociState(specs.StateRunning)); err != nil {
		return errors.Join(err, c.stop(ctx, true))
	}
	return nil
}

func (c *Container) guestID() protocol.ContainerID { return protocol.ContainerID(c.record.ID) }

// endedInGuest tells whether a call failed because the container has just
// ended. Its stand-in then carries the outcome, a lost sandbox included.
func (c *Container) endedInGuest(ctx context.Context) bool {
	const exitPatience = 5 * time.Second
	return ctx.Err() == nil && c.record.StandIn.awaitExit(exitPatience)
}

func (c *Container) joinNetwork(ctx context.Context) error {
	conn, err := c.dial(ctx, monitorSocket)
	if err != nil {
		return err
	}
	defer conn.Close()
	if err := conn.SetDeadline(time.Now().Add(callPatience)); err != nil {
		return err
	}
	return monitor.Start(conn, network.JoinOptions{Resolvers: c.resolvers(), Pod: c.record.VM.PodResources != nil})
}

// resolvers returns the name servers that the container will ask. The file may
// be the image's, so it is looked up inside the root, and only if it is plain.
func (c *Container) resolvers() []netip.Addr {
	root, path := c.record.Rootfs, resolvConf
	if mounted := c.record.VM.ResolvConf; mounted != "" {
		root, path = "/", mounted
	}
	dir, err := os.OpenFile(root, unix.O_PATH|unix.O_DIRECTORY, 0)
	if err != nil {
		return nil
	}
	defer dir.Close()
	fd, err := unix.Openat2(int(dir.Fd()), path, &unix.OpenHow{
		Flags: unix.O_PATH | unix.O_CLOEXEC, Resolve: unix.RESOLVE_IN_ROOT | unix.RESOLVE_NO_MAGICLINKS,
	})
	if err != nil {
		return nil
	}
	defer unix.Close(fd)
	var stat unix.Stat_t
	if unix.Fstat(fd, &stat) != nil || stat.Mode&unix.S_IFMT != unix.S_IFREG {
		return nil
	}
	file, err := os.Open(fmt.Sprintf("/proc/self/fd/%d", fd))
	if err != nil {
		return nil
	}
	defer file.Close()
	return parseResolvers(file)
}

func parseResolvers(conf io.Reader) (resolvers []netip.Addr) {
	const maxSize, maxResolvers = 64 << 10, 8
	for lines := bufio.NewScanner(io.LimitReader(conf, maxSize)); lines.Scan() && len(resolvers) < maxResolvers; {
		if fields := strings.Fields(lines.Text()); len(fields) >= 2 && fields[0] == "nameserver" {
			if address, err := netip.ParseAddr(fields[1]); err == nil {
				resolvers = append(resolvers, address)
			}
		}
	}
	return resolvers
}

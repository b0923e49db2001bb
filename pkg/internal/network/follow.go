package network

import (
	"context"
	"encoding/binary"
	"errors"
	"fmt"
	"slices"
	"time"

	"github.com/mdlayher/netlink"
	"github.com/sirupsen/logrus"
	"golang.org/x/sys/unix"
)

const (
	// configureTimeout bounds the guest's work on one change.
	configureTimeout = time.Minute
	// A change that failed is tried again, ever less often.
	firstRetry, lastRetry = 100 * time.Millisecond, time.Minute
)

func subscribe() (*netlink.Conn, error) {
	conn, err := netlink.Dial(unix.NETLINK_ROUTE, &netlink.Config{Groups: unix.RTMGRP_LINK | unix.RTMGRP_NEIGH |
		unix.RTMGRP_IPV4_IFADDR | unix.RTMGRP_IPV4_ROUTE | unix.RTMGRP_IPV6_IFADDR | unix.RTMGRP_IPV6_ROUTE})
	if err != nil {
		return nil, fmt.Errorf("watch the network namespace: %w", err)
	}
	return conn, nil
}

// follow passes changes on to the guest until the subscription is closed. An
// engine connects a running container to a network without telling its runtime.
//
// A notification only prompts a new survey, so lost ones do no harm.
func (n *Network) follow(subscription *netlink.Conn) {
	changed := make(chan struct{}, 1)
	go func() {
		defer close(changed)
		for {
			messages, err := subscription.Receive()
			if err != nil && !errors.Is(err, unix.ENOBUFS) {
				return
			}
			if err != nil || slices.ContainsFunc(messages, isChange) {
				select {
				case changed <- struct{}{}:
				default:
				}
			}
		}
	}()
	var retry <-chan time.Time
	for delay := firstRetry; ; {
		select {
		case _, open := <-changed:
			if !open {
				return
			}
		case <-retry:
		}
		ctx, cancel := context.WithTimeout(context.Background(), configureTimeout)
		err := n.Sync(ctx)
		cancel()
		if err == nil {
			retry, delay = nil, firstRetry
			continue
		}
		// One failure is ordinary: an interface can vanish while it is read.
		if delay > firstRetry {
			logrus.WithError(err).Warn("cannot pass a change of the network on to the guest")
		}
		retry, delay = time.After(delay), min(2*delay, lastRetry)
	}
}

// isChange leaves out the news of neighbours that mere traffic makes.
func isChange(message netlink.Message) bool {
	const stateOffset = 8 // in struct ndmsg
	if message.Header.Type != unix.RTM_NEWNEIGH || len(message.Data) < unix.SizeofNdMsg {
		return true
	}
	return binary.NativeEndian.Uint16(message.Data[stateOffset:])&unix.NUD_PERMANENT != 0
}

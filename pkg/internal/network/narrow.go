package network

import (
	"context"
	"errors"
	"os"

	"github.com/sirupsen/logrus"

	"github.com/csbx/csbx/pkg/internal/egress"
)

// Narrow puts a list in force that allows no more than the present one. When it
// returns, nothing else passes, not even on connections that were open.
//
// It takes over refusals, a socket from [RefusalSocket], which a sandbox that
// has had no list lacks and can no longer make.
func (n *Network) Narrow(ctx context.Context, entries []string, refusals *os.File) error {
	n.mu.Lock()
	defer n.mu.Unlock()
	if n.held == nil {
		return errors.Join(errors.New("the network is closed"), refusals.Close())
	}
	if n.refuser.File == nil {
		n.refuser = refuser{refusals}
		n.held = append(n.held, refusals)
	} else {
		defer refusals.Close()
	}
	policy, err := n.rules.policy().Narrow(entries)
	if err != nil {
		return err
	}
	if policy.NeedsProxy() && n.proxy == nil {
		return egress.ErrNoProxy
	}
	if err := n.enforce(policy); err != nil {
		return err
	}
	if n.proxy != nil {
		if err := n.proxy.Review(); err != nil {
			n.config.OnLost(err) // Nothing else would end its connections.
			return err
		}
	}
	if n.joined {
		// The rest is for the workload's own good, and the rules hold without it.
		ctx, cancel := context.WithTimeout(ctx, configureTimeout)
		defer cancel()
		if err := errors.Join(n.apply(ctx, n.ruled), n.cutConnections()); err != nil {
			logrus.WithError(err).Warn("the guest may not know of its narrower egress list")
		}
	}
	return nil
}

// enforce changes the rules, or leaves them as they were.
func (n *Network) enforce(policy *egress.Policy) error {
	if n.tap != 0 {
		if err := n.prepareFilter(); err != nil {
			return err
		}
	}
	return n.rules.narrow(policy, n.tap, n.ruled)
}

// cutConnections wakes the processes that wait on a connection that is now
// denied. A reset needs the sequence number, so each is made to send a packet,
// which is then refused like any other.
func (n *Network) cutConnections() error {
	held, err := n.heldByGuest()
	for _, open := range held {
		l, isOwn := n.ruled.linkWhere(func(l link) bool { return l.has(open.Local.Addr()) })
		if isOwn && open.Remote.Addr().BitLen() == open.Local.Addr().BitLen() && len(n.rules.reach(open.Remote, "")) == 0 {
			n.refuser.send(prod(open), n.tap, l.MAC)
		}
	}
	return err
}

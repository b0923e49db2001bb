package egress

// ErrNoChecker is going away.
var ErrNoChecker = ErrNoProxy

// NeedsChecker is going away.
func (p *Policy) NeedsChecker() bool { return p.NeedsProxy() }

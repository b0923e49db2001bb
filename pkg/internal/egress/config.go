package egress

// Config is a sandbox's egress list, as it is planned, stored and enforced. Its
// keys are part of the stored state.
type Config struct {
	// Filtered restricts the network to Allow, even if that is empty.
	Filtered bool     `json:"filtered,omitempty"`
	Allow    []string `json:"allow,omitempty"`
	// FromHost has connections made from the network of the sandbox's creator.
	FromHost bool `json:"fromHost,omitempty"`
	// Accept may connect in, once the sandbox is Filtered.
	Accept Clients `json:"accept,omitzero"`
}

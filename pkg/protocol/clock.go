package protocol

import "time"

// ClockInterval is the time between corrections of the guest's clock.
const ClockInterval = time.Minute

// ClockRequest tells the guest what the host's clock read during an earlier
// call. However late it arrives, it is as true as when it was sent.
type ClockRequest struct {
	// Monotonic is the answer to that call, or zero if there was none.
	Monotonic time.Duration `json:"monotonic,omitempty"`
	// Earliest and Latest are the host's time before and after that call.
	Earliest time.Time `json:"earliest"`
	Latest   time.Time `json:"latest"`
	// StepBack says that the host's clock was set back, so the guest's may be.
	StepBack bool `json:"stepBack,omitempty"`
}

// ClockResponse is a reading of the guest's monotonic clock.
type ClockResponse struct {
	Monotonic time.Duration `json:"monotonic"`
}

package protocol

import (
	"errors"
	"testing"
)

func TestAConfinementFitsAnOlderAgent(t *testing.T) {
	c := Confinement{Sanitize: &Policy{}, FixedAddresses: true}
	if err := c.FitTo(CurrentRevision); err != nil || c.Sanitize == nil {
		t.Errorf("today's agent gets %+v, %v", c, err)
	}
	if err := c.FitTo(FirstRevision); !errors.Is(err, ErrUnsupported) {
		t.Errorf("fixed addresses give %v", err)
	}
	c = Confinement{Sanitize: &Policy{}}
	if err := c.FitTo(FirstRevision); err != nil || c.Sanitize != nil {
		t.Errorf("the older agent gets %+v, %v", c, err)
	}
}

package steps

import (
	"errors"
	"io"
	"testing"
)

func TestAFailureIsNamedAndEndsTheList(t *testing.T) {
	ran := ""
	step := func(name string, err error) Step {
		return To(name, func() error {
			ran += name
			return err
		})
	}
	err := InOrder(step("a", nil), step("b", io.EOF), step("c", nil))
	if ran != "ab" || !errors.Is(err, io.EOF) || err.Error() != "b: EOF" {
		t.Errorf("ran %q, and got %v", ran, err)
	}
}

package failure

import "errors"

// remedied reads "fault; remedy".
type remedied struct {
	fault  error
	remedy string
}

func (r remedied) Error() string { return r.fault.Error() + "; " + r.remedy }
func (r remedied) Unwrap() error { return r.fault }

// WithRemedy adds what to do about a fault. It is for errors that are handed on
// as they are, since [Split] drops what a wrapper says.
func WithRemedy(fault error, remedy string) error { return remedied{fault, remedy} }

// Split undoes [WithRemedy]. Any other error has no remedy apart from its text.
func Split(err error) (fault, remedy string) {
	if r, ok := errors.AsType[remedied](err); ok {
		return r.fault.Error(), r.remedy
	}
	return err.Error(), ""
}

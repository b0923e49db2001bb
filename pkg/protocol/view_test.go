package protocol

import (
	"bytes"
	"errors"
	"fmt"
	"io"
	"slices"
	"strings"
	"testing"
)

func TestAListArrivesWholeOrFails(t *testing.T) {
	list := func(failure error) *bytes.Buffer {
		stream := new(bytes.Buffer)
		_ = WriteList(stream, func(add func(int) error) error { return errors.Join(add(0), add(7), failure) }) // A buffer takes anything.
		return stream
	}
	if got, err := ReadList[int](list(nil)); err != nil || !slices.Equal(got, []int{0, 7}) {
		t.Errorf("got %v, %v", got, err)
	}
	if _, err := ReadList[int](list(fmt.Errorf("\x1b %w", ErrNotRunning))); !errors.Is(err, ErrNotRunning) || !strings.HasPrefix(err.Error(), `\x1b`) {
		t.Errorf("a failure came as %q", err)
	}
	for size := range int64(list(nil).Len()) {
		if _, err := ReadList[int](io.LimitReader(list(nil), size)); err == nil {
			t.Errorf("the first %d bytes passed for a list", size)
		}
	}
}

func TestAListWithoutEndIsRefused(t *testing.T) {
	for _, item := range []string{"", strings.Repeat("x", 60<<10)} {
		var message bytes.Buffer
		_ = Write(&message, listed[string]{Item: item})
		stream := bytes.Repeat(message.Bytes(), min(1<<21, 2*MaxListSize/message.Len()))
		if _, err := ReadList[string](bytes.NewReader(stream)); !strings.Contains(fmt.Sprint(err), "over the limit") {
			t.Errorf("with items of %d bytes: %v", len(item), err)
		}
	}
}

package fileshare

import (
	"bytes"
	"reflect"
	"testing"
)

func TestDecoderSurvivesAnyReadSize(t *testing.T) {
	want := []Frame{
		{KindMessage, 7, []byte("hello")},
		{KindUnmounted, 1, []byte{}},
		{KindOrdered, 1 << 31, bytes.Repeat([]byte{0xab}, MaxPayload)},
		{KindSync, 0, make([]byte, TokenSize)},
	}
	var stream []byte
	for _, f := range want {
		stream = f.Append(stream)
	}
	for _, size := range []int{1, 5, HeaderSize, 4096, len(stream)} {
		var d Decoder
		var got []Frame
		for rest := stream; len(rest) > 0; {
			n := copy(d.Space(), rest[:min(size, len(rest))])
			d.Filled(n)
			rest = rest[n:]
			for f, ok, _ := d.Next(); ok; f, ok, _ = d.Next() {
				f.Payload = bytes.Clone(f.Payload)
				got = append(got, f)
			}
		}
		if !reflect.DeepEqual(got, want) || d.Partial() {
			t.Errorf("reads of %d bytes gave other frames", size)
		}
	}
}

func TestDecoderRefusesOversizedFrames(t *testing.T) {
	var d Decoder
	d.Filled(copy(d.Space(), Frame{Payload: make([]byte, MaxPayload+1)}.Append(nil)))
	if _, _, err := d.Next(); err == nil {
		t.Error("no error")
	}
}

package fileshare

import (
	"encoding/binary"
	"fmt"
)

const (
	// HeaderSize is the length of a frame's header: the payload's length, the
	// export and the kind, each a little-endian uint32.
	HeaderSize = 12
	// MaxData is the most that one FUSE read or write carries.
	MaxData = 1 << 20
	// MaxPayload leaves room for FUSE's own headers around MaxData.
	MaxPayload = MaxData + 4096
)

// Kind says what a frame's payload is.
type Kind uint32

const (
	// KindMessage is a FUSE request from the guest, or a reply from the host.
	KindMessage Kind = iota + 1
	// KindOrdered is a FUSE notification or reply from the host that takes
	// effect after all earlier frames of this kind. Notifications may block in
	// the guest's kernel until some KindMessage has been delivered.
	KindOrdered
	// KindSync carries a token from the guest. The host echoes it after the
	// notifications for every change made so far.
	KindSync
	// KindFlush carries a token from the guest. The host echoes it after its
	// replies to all earlier writes.
	KindFlush
	// KindUnmounted tells the host that the guest holds nothing of the export.
	KindUnmounted
	// KindFull tells the guest that the write budget refused a request. The
	// frame names the [Mount], and the payload is the requester's pid, a little-endian uint32.
	KindFull
	// KindPrune asks the guest to forget the export's unused names and inodes, and
	// those of the overlays on it. It takes effect in order with KindOrdered.
	KindPrune
	// KindTime carries the host's time in nanoseconds, a little-endian int64. No
	// file in the replies that follow it was written later.
	KindTime
	// KindStalled says that the export's file system does not answer. The guest
	// holds its requests back, and a sync does not wait for it.
	KindStalled
	// KindResumed ends a stall.
	KindResumed
	// KindChanged says that the host has changed something in the export. It
	// comes again only after a [ReplayBegin].
	KindChanged
	// KindDetach is the guest's last frame on a stream. It carries a token, which
	// the host echoes as its own last one. Both then wait for another stream.
	KindDetach
	// KindWriteBack asks the guest to start writing the export's shared mappings back.
	KindWriteBack
	// KindAnswered is a FUSE request that the relay has answered itself: a close, the open of a
	// [SystemNode] for reading, or what [AnswerTimes] allows. The host replies only if that last fails.
	KindAnswered
	// KindSystemChanged ends the relay's answering of the export's opens.
	KindSystemChanged
	// KindForecast carries a [Forecast].
	KindForecast
)

const (
	// SystemNode is set in the id of a file in a system directory of a root.
	SystemNode = 1 << 61
	// RelayHandle is added to the number of an open that the relay answers, to give its handle.
	RelayHandle = 1 << 63
)

// TokenSize is the length of the payload of KindSync, KindFlush and KindDetach.
const TokenSize = 16

// Frame is one unit of the stream.
type Frame struct {
	Kind    Kind
	Export  ExportID
	Payload []byte
}

// PutHeader writes the header of a frame whose payload is the rest of b.
func PutHeader(b []byte, kind Kind, export ExportID) {
	binary.LittleEndian.PutUint32(b, uint32(len(b)-HeaderSize))
	binary.LittleEndian.PutUint32(b[4:], uint32(export))
	binary.LittleEndian.PutUint32(b[8:], uint32(kind))
}

// ParseHeader is the reverse of [PutHeader]. The frame has no payload yet.
func ParseHeader(b []byte) (f Frame, size int, err error) {
	length := binary.LittleEndian.Uint32(b)
	if length > MaxPayload {
		return f, 0, fmt.Errorf("frame of %d bytes exceeds the limit of %d", length, MaxPayload)
	}
	return Frame{Export: ExportID(binary.LittleEndian.Uint32(b[4:])), Kind: Kind(binary.LittleEndian.Uint32(b[8:]))}, int(length), nil
}

// Append appends the encoded frame to b.
func (f Frame) Append(b []byte) []byte {
	start := len(b)
	b = append(b, make([]byte, HeaderSize)...)
	b = append(b, f.Payload...)
	PutHeader(b[start:], f.Kind, f.Export)
	return b
}

// Decoder cuts a stream into frames, however the reads divide it. The caller
// reads into Space, reports the count to Filled and takes frames from Next
// until there are none. The zero value is ready for use.
type Decoder struct {
	buf        []byte
	start, end int
}

// Space returns the buffer for the next read. It invalidates earlier frames.
func (d *Decoder) Space() []byte {
	if d.buf == nil {
		d.buf = make([]byte, HeaderSize+MaxPayload)
	}
	if d.start > 0 {
		d.end = copy(d.buf, d.buf[d.start:d.end])
		d.start = 0
	}
	return d.buf[d.end:]
}

// Filled records that n bytes were read into Space.
func (d *Decoder) Filled(n int) { d.end += n }

// Partial reports whether bytes remain that Next has not returned.
func (d *Decoder) Partial() bool { return d.start < d.end }

// Next returns the next frame, if all of it has arrived. After an error the
// stream is unusable.
func (d *Decoder) Next() (frame Frame, ok bool, err error) {
	b := d.buf[d.start:d.end]
	if len(b) < HeaderSize {
		return Frame{}, false, nil
	}
	frame, size, err := ParseHeader(b)
	end := HeaderSize + size
	if err != nil || len(b) < end {
		return Frame{}, false, err
	}
	d.start += end
	frame.Payload = b[HeaderSize:end:end]
	return frame, true, nil
}

package proxy

import (
	"errors"
	"net"
	"os"
	"testing"
	"time"

	"github.com/csbx/csbx/pkg/internal/network/slots"
	"github.com/csbx/csbx/pkg/protocol"
)

// newFullRig has one slot, which a request has taken. No process holds any connection.
func newFullRig(t *testing.T, request string) (r *rig, guest, site *net.TCPConn) {
	r = newRig(t)
	r.slots = slots.New(1, func() ([]protocol.Connection, error) { return nil, nil })
	guest = r.connect()
	send(guest, request)
	return r, guest, r.accept()
}

// awaitRoom returns when a further request has reached the site.
func (r *rig) awaitRoom() {
	guest := r.track(must(net.Dial("tcp", r.entry.Addr().String())))
	send(guest, get)
	go r.carry(must(r.entry.AcceptTCP()), addressOf(r.site.Addr()))
	receive(r.t, r.accept(), get)
}

func TestAnAbandonedRequestIsStillDelivered(t *testing.T) {
	r, guest, site := newFullRig(t, get)
	must(0, guest.Close())
	r.awaitRoom()
	receiveAll(t, site, get)
}

func TestAnAbandonedUploadIsResetWhenItStalls(t *testing.T) {
	r, guest, site := newFullRig(t, "PUT / HTTP/1.1\r\nHost: one.test\r\nContent-Length: 1000000000000\r\n\r\n")
	for err := error(nil); !errors.Is(err, os.ErrDeadlineExceeded); {
		must(0, guest.SetDeadline(time.Now().Add(200*time.Millisecond)))
		_, err = guest.Write(make([]byte, 1<<20))
	}
	must(0, guest.Close())
	r.awaitRoom()
	wantReset(t, site)
}

func TestAServerThatHasGoneGivesUpItsSlot(t *testing.T) {
	r, guest, site := newFullRig(t, get)
	receive(t, site, get)
	send(site, "answer")
	must(0, site.CloseWrite())
	receiveAll(t, guest, "answer")
	// So it goes when a keepalive probe finds the socket closed.
	must(0, errors.Join(site.SetLinger(0), site.Close()))
	r.awaitRoom()
}

package events

import (
	"encoding/binary"
	"encoding/hex"
	"fmt"
	"os"
	"strconv"
	"strings"
	"time"

	seccomp "github.com/seccomp/libseccomp-golang"
	"github.com/sirupsen/logrus"
	"golang.org/x/sys/unix"

	"github.com/csbx/csbx/pkg/protocol"
)

const (
	// auditReadLog is the multicast group of the audit log. The kernel logs a
	// seccomp kill there even with auditing off, so other calls cost nothing.
	auditReadLog = 1
	// A marker is sent again if a flood has pushed it out of the queue.
	markerAttempts = 5
	markerTimeout  = time.Second
)

type auditLog struct {
	*source
	sent int
	// waiting holds a channel for each marker that has yet to come back.
	waiting map[string]chan struct{}
}

func (w *Watcher) openAudit() error {
	fd, err := listen(unix.NETLINK_AUDIT, auditReadLog)
	if err != nil {
		return fmt.Errorf("open the audit log, which needs CONFIG_AUDIT and no audit=0: %w", err)
	}
	w.audit = &auditLog{source: newSource(fd, &w.mu, nil, w.handleAudit), waiting: map[string]chan struct{}{}}
	return nil
}

func (w *Watcher) handleAudit(message []byte) {
	if len(message) < unix.SizeofNlMsghdr {
		return
	}
	record := string(message[unix.SizeofNlMsghdr:])
	switch binary.NativeEndian.Uint16(message[4:]) {
	case unix.AUDIT_SECCOMP:
		if event, ok := parseSeccomp(record); ok {
			w.deny(event)
		}
	case unix.AUDIT_USER_AVC:
		for marker, returned := range w.audit.waiting {
			if strings.Contains(record, marker) {
				close(returned)
				delete(w.audit.waiting, marker)
			}
		}
	}
}

// flushAudit returns once the records so far have been handled. A kernel
// thread delivers them some time later, in order, so it sends one of its own
// and waits for that. AUDIT_USER_AVC is the one type taken with auditing off.
func (w *Watcher) flushAudit() {
	returned := make(chan struct{})
	w.mu.Lock()
	w.audit.sent++
	marker := fmt.Sprintf("csbx-%d-%d.", os.Getpid(), w.audit.sent)
	w.audit.waiting[marker] = returned
	w.mu.Unlock()

	for range markerAttempts {
		if err := send(w.audit.fd, unix.AUDIT_USER_AVC, []byte(marker+"\x00")); err != nil {
			break
		}
		select {
		case <-returned:
			return
		case <-time.After(markerTimeout):
		}
	}
	logrus.Warn("the audit log does not answer, so a denied call may go unreported")
}

// send sends a netlink request to the kernel.
func send(fd int, kind uint16, body []byte) error {
	header := unix.NlMsghdr{Len: uint32(unix.SizeofNlMsghdr + len(body)), Type: kind, Flags: unix.NLM_F_REQUEST}
	message, _ := binary.Append(nil, binary.NativeEndian, header) // It has a fixed size.
	return unix.Sendto(fd, append(message, body...), 0, &unix.SockaddrNetlink{Family: unix.AF_NETLINK})
}

// parseSeccomp reads the record of a call that was answered with a kill. The
// kernel writes a name in hex if it has a space or a quote, so no name can
// pose as a field.
func parseSeccomp(record string) (protocol.Event, bool) {
	fields := map[string]string{}
	for field := range strings.FieldsSeq(record) {
		name, value, _ := strings.Cut(field, "=")
		fields[name] = value
	}
	pid, pidErr := strconv.Atoi(fields["pid"])
	arch, archErr := strconv.ParseUint(fields["arch"], 16, 32)
	number, numberErr := strconv.ParseInt(fields["syscall"], 10, 32)
	if pidErr != nil || archErr != nil || numberErr != nil || fields["sig"] != strconv.Itoa(int(unix.SIGSYS)) {
		return protocol.Event{}, false
	}
	command := strings.Trim(fields["comm"], `"`)
	if decoded, err := hex.DecodeString(fields["comm"]); err == nil {
		command = string(decoded)
	}
	return protocol.Event{Kind: protocol.EventSyscall, Detail: callName(uint32(arch), int32(number)), PID: pid, Command: command}, true
}

// callName names a call, and its numbering if that is not the native one.
func callName(auditArch uint32, number int32) string {
	arch, label := numbering(auditArch, number)
	name, err := seccomp.ScmpSyscall(number).GetNameByArch(arch)
	if err != nil {
		name = fmt.Sprintf("number %d", number)
	}
	if label != "" {
		name += " (" + label + ")"
	}
	return name
}

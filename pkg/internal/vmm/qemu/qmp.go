package qemu

import (
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"os"
	"time"

	"golang.org/x/sys/unix"
)

// qmp speaks QEMU's machine protocol, for one caller at a time.
type qmp struct {
	socket *os.File
	// answers is nil until the first command.
	answers *json.Decoder
}

// qmpMessage is an answer or an event.
type qmpMessage struct {
	Return json.RawMessage
	Error  *struct{ Desc string }
	Event  string
	Data   struct{ Status string }
}

type qmpStep struct {
	command string
	rights  []byte
	until   func(qmpMessage) bool
}

func answered(m qmpMessage) bool { return m.Return != nil }

// migrate moves the devices' state to or from a file.
func (q *qmp) migrate(ctx context.Context, command string, state *os.File) error {
	completed := func(m qmpMessage) bool { return m.Event == "MIGRATION" && m.Data.Status == "completed" }
	err := q.run(ctx,
		qmpStep{`{"execute":"migrate-set-capabilities","arguments":{"capabilities":[` +
			`{"capability":"x-ignore-shared","state":true},{"capability":"events","state":true}]}}`, nil, answered},
		qmpStep{`{"execute":"getfd","arguments":{"fdname":"state"}}`, unix.UnixRights(int(state.Fd())), answered},
		qmpStep{`{"execute":"` + command + `","arguments":{"uri":"fd:state"}}`, nil, completed})
	if err != nil {
		return fmt.Errorf("QEMU's %s: %w", command, err)
	}
	return nil
}

// resume starts a VM that a migration has stopped. QEMU says that one is complete
// a moment before it allows that, and has no event for the rest.
func (q *qmp) resume(ctx context.Context) error {
	for {
		var status struct{ Status string }
		err := q.run(ctx, qmpStep{`{"execute":"query-status"}`, nil, func(m qmpMessage) bool {
			return json.Unmarshal(m.Return, &status) == nil && status.Status != ""
		}})
		switch {
		case err != nil:
			return err
		case status.Status != "finish-migrate":
			return q.run(ctx, qmpStep{`{"execute":"cont"}`, nil, answered})
		}
		time.Sleep(time.Millisecond)
	}
}

func (q *qmp) run(ctx context.Context, steps ...qmpStep) error {
	defer context.AfterFunc(ctx, func() { _ = q.socket.SetDeadline(time.Now()) })()
	if q.answers == nil {
		q.answers = json.NewDecoder(q.socket)
		steps = append([]qmpStep{{`{"execute":"qmp_capabilities"}`, nil, answered}}, steps...)
	}
	for _, step := range steps {
		if err := q.send(step.command, step.rights); err != nil {
			return err
		}
		if err := q.await(step.until); err != nil {
			return err
		}
	}
	return nil
}

func (q *qmp) await(want func(qmpMessage) bool) error {
	for {
		var message qmpMessage
		switch err := q.answers.Decode(&message); {
		case err != nil:
			return err
		case message.Error != nil:
			return errors.New(message.Error.Desc)
		case message.Event == "MIGRATION" && message.Data.Status == "failed":
			return errors.New("the migration failed")
		case want(message):
			return nil
		}
	}
}

func (q *qmp) send(command string, rights []byte) (err error) {
	raw, err := q.socket.SyscallConn()
	if err != nil {
		return err
	}
	controlErr := raw.Control(func(fd uintptr) { err = unix.Sendmsg(int(fd), []byte(command), rights, nil, unix.MSG_NOSIGNAL) })
	return errors.Join(controlErr, err)
}

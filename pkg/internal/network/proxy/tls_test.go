package proxy

import (
	"bytes"
	"crypto/ed25519"
	"crypto/rand"
	"crypto/sha256"
	"crypto/tls"
	"crypto/x509"
	"encoding/binary"
	"io"
	"slices"
	"strings"
	"testing"
)

type recording struct {
	replay
	written *bytes.Buffer
}

func (r recording) Write(data []byte) (int, error) { return r.written.Write(data) }

// hello returns the record of Go's ClientHello, which has a post-quantum key.
func hello(name string) string {
	conn := recording{replay{from: strings.NewReader("")}, new(bytes.Buffer)}
	_ = tls.Client(conn, &tls.Config{ServerName: name, InsecureSkipVerify: true}).Handshake()
	return conn.written.String()[:recordHeaderSize+payloadSize(conn.written.Bytes())]
}

// records cuts payload into records of at most size bytes.
func records(kind byte, payload string, size int) string {
	var all []byte
	for part := range slices.Chunk([]byte(payload), size) {
		all = append(binary.BigEndian.AppendUint16(append(all, kind, 3, 3), uint16(len(part))), part...)
	}
	return string(all)
}

func split(hello string, size int) string {
	return records(recordHandshake, hello[recordHeaderSize:], size)
}

// extended returns a hello with one more extension.
func extended(hello string, kind uint16, body string) string {
	message := []byte(hello[recordHeaderSize:])
	at := messageHeaderSize + 2 + 32
	at += 1 + int(message[at])                           // the session
	at += 2 + int(binary.BigEndian.Uint16(message[at:])) // the ciphers
	at += 1 + int(message[at])                           // compression
	message = append(binary.BigEndian.AppendUint16(binary.BigEndian.AppendUint16(message, kind), uint16(len(body))), body...)
	binary.BigEndian.PutUint16(message[at:], uint16(len(message)-at-2))
	binary.BigEndian.PutUint16(message[2:], uint16(len(message)-messageHeaderSize))
	return records(recordHandshake, string(message), 1<<14)
}

func serverHello(random string) string {
	return records(recordHandshake, "\x02\x00\x00\x22\x03\x03"+random, 7)
}

type helloCase struct {
	sent, name string
	passes     bool
}

func hellos() map[string]helloCase {
	const serverName, padding, encryptedHello = 0, 21, 0xfe0d
	one := hello("one.test")
	return map[string]helloCase{
		"whole":            {one, "", true},
		"a byte a record":  {split(one, 1), "", true},
		"beyond a record":  {extended(one, padding, strings.Repeat("\x00", 20000)), "", true},
		"encrypted":        {extended(one, encryptedHello, "\x00\x00\x01\x00\x01\x07\x00\x02ab\x00\x02cd"), "", true},
		"another name":     {split(hello("other.test"), 100), "other.test", false},
		"no name":          {hello(""), "", false},
		"two names":        {extended(one, serverName, "\x00\x0d\x00\x00\x0aother.test"), "", false},
		"two in a record":  {split(one+hello("other.test")[recordHeaderSize:], 1<<14), "", false},
		"too long":         {extended(one, padding, strings.Repeat("\x00", bufferSize)), "", false},
		"empty records":    {"\x16\x03\x03\x00\x00" + one, "", false},
		"data in between":  {split(one, 100)[:105] + records(recordData, "x", 1) + split(one, 100)[105:], "", false},
		"a server's hello": {serverHello(strings.Repeat("r", 32)), "", false},
	}
}

func TestClientHellos(t *testing.T) {
	for name, c := range hellos() {
		t.Run(name, func(t *testing.T) {
			r := newRig(t)
			guest := r.connect()
			for packet := range slices.Chunk([]byte(c.sent), 500) {
				must(guest.Write(packet))
			}
			if c.passes {
				receive(t, r.accept(), c.sent)
				return
			}
			receiveAll(t, guest, string(accessDenied))
			r.wantReport(c.name)
			r.wantNoDial()
		})
	}
}

func TestWhatMayFollowAClientHello(t *testing.T) {
	retryRandom := sha256.Sum256([]byte("HelloRetryRequest"))
	retry, settled := serverHello(string(retryRandom[:])), serverHello(strings.Repeat("r", 32))
	early := records(recordCipherChange, "\x01", 1) + records(recordData, "early", 5)
	one, other := hello("one.test"), hello("other.test")
	for name, c := range map[string]struct{ answer, sent, want string }{
		"anything, once it is taken": {settled, early + "x", early + "x"},
		"also after a warning":       {records(recordAlert, "\x01\x70", 2) + settled, "x", "x"},
		"a second hello":             {retry, early + one + "x", early + one + "x"},
		"not for another name":       {retry, early + other + "x", early},
		"nothing, if it is not TLS":  {"HTTP/1.1 400 Bad Request\r\n\r\n", getOther, ""},
	} {
		t.Run(name, func(t *testing.T) {
			r := newRig(t)
			guest := r.connect()
			send(guest, one+c.sent)
			must(0, guest.CloseWrite())
			site := r.accept()
			receive(t, site, one)
			send(site, c.answer)
			receiveAll(t, site, c.want)
			receive(t, guest, c.answer)
		})
	}
}

func TestRealHandshakes(t *testing.T) {
	public, private, _ := ed25519.GenerateKey(nil)
	certificate := must(x509.CreateCertificate(rand.Reader, &x509.Certificate{}, &x509.Certificate{}, public, private))
	for name, config := range map[string]*tls.Config{
		"1.2": {MaxVersion: tls.VersionTLS12}, "1.3": {}, "retried": {CurvePreferences: []tls.CurveID{tls.CurveP384}},
	} {
		t.Run(name, func(t *testing.T) {
			r := newRig(t)
			config.Certificates = []tls.Certificate{{Certificate: [][]byte{certificate}, PrivateKey: private}}
			client := tls.Client(r.connect(), &tls.Config{ServerName: "one.test", InsecureSkipVerify: true})
			go func() {
				site := tls.Server(r.accept(), config)
				_, _ = io.Copy(site, site)
			}()
			send(client, "secret")
			receive(t, client, "secret")
			if got := client.ConnectionState().HelloRetryRequest; got != (name == "retried") {
				t.Errorf("the server asked for a second hello: %v", got)
			}
		})
	}
}

// A hello must have one name, and one end, however it is cut into records.
func FuzzClientHello(f *testing.F) {
	for _, c := range hellos() {
		f.Add(c.sent[:min(len(c.sent), 4000)])
	}
	f.Fuzz(func(t *testing.T, sent string) {
		_, _ = readServerHello(reader(sent), io.Discard)
		name, size, err := peekClientHello(reader(sent))
		if err != nil {
			return
		}
		_, message, _, _ := peekHandshake(reader(sent[:size]))
		whole := records(recordHandshake, string(message), 1<<14)
		if again, wholeSize, err := peekClientHello(reader(whole + "more")); again != name || wholeSize != len(whole) {
			t.Fatalf("%q became %q, %v", name, again, err)
		}
	})
}

package daemon

import "testing"

// siteServer is a resolver that gives every name the address 203.0.113.1, and an HTTPS server there.
const siteServer = `
import http.server, os, socket, ssl, threading
def resolve():
    while True:
        query, client = names.recvfrom(512)
        question = query[12:query.index(0, 12) + 5]
        record = bytes.fromhex("c00c 0001 0001 0000003c 0004 cb007101") * (question[-3] == 1)
        names.sendto(query[:2] + bytes([0x81, 0x80, 0, 1, 0, bool(record), 0, 0, 0, 0]) + question + record, client)
names = socket.socket(type=socket.SOCK_DGRAM)
names.bind(("203.0.113.1", 53))
threading.Thread(target=resolve).start()
context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
context.load_cert_chain("site.pem", "site.key")
os.chdir("site")
server = http.server.ThreadingHTTPServer(("203.0.113.1", 443), http.server.SimpleHTTPRequestHandler)
server.socket = context.wrap_socket(server.socket, server_side=True)
server.serve_forever()`

// StartSite serves a new directory, which it returns, as https://name/. The server and the
// resolver that leads to it are within the host, and only the host trusts its certificate.
func (h *Host) StartSite(t testing.TB, name string) string {
	t.Helper()
	h.Must(t, "sh", "-ec", `mkdir site; ip address add 203.0.113.1 dev lo
		rm -f /etc/resolv.conf; echo nameserver 203.0.113.1 >/etc/resolv.conf
		openssl req -x509 -newkey ed25519 -nodes -subj /CN=$0 -addext subjectAltName=DNS:$0 -keyout site.key -out site.pem
		cp --remove-destination site.pem /etc/ssl/certs/ca-certificates.crt`, name)
	h.StartDaemon(t, []string{"curl", "-sf", "https://" + name}, "python3", "-c", siteServer)
	return h.Dir + "/site"
}

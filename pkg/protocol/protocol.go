// Package protocol holds all that the host and the guest of a sandbox share.
//
// A VM has two byte streams to its host. [PortFiles] carries the file share.
// [PortControl] carries a multiplexed session, whose streams each open with a
// [Header] that says what they are for.
//
// The guest may be compromised, so the host treats everything that it reads
// here as untrusted input: every message has a size limit.
package protocol

// Version is that of this protocol. The host and the guest files are
// built together, and refuse each other when it differs. That is settled when a
// VM starts; later subcommands go by the sandbox's [Revision].
const Version = 3

// Port is one of the byte streams between a VM and its host.
type Port uint32

// The ports, which are vsock port numbers or virtio-serial port numbers.
const (
	PortControl Port = 1
	PortFiles   Port = 2
)

// Transport is the kind of device that carries the ports.
type Transport string

// The transports.
const (
	TransportVsock  Transport = "vsock"
	TransportSerial Transport = "serial"
)

// TransportVariable is the kernel argument that names the transport. The
// kernel hands it to init as an environment variable.
const TransportVariable = "CSBX_TRANSPORT"

// ScratchVariable is the kernel argument that says that the VM has a scratch
// disk, which the guest may mount at once: a snapshot is saved with it.
const ScratchVariable = "CSBX_SCRATCH"

// ReadyLine is what the guest prints on its console once it waits for the
// host. It knows nothing of a container yet, so it can be snapshotted.
const ReadyLine = "csbx: guest ready"

// ContainerID names a container within its sandbox.
type ContainerID string

// ProcessID names a process that has a stand-in on the host: a container's
// first process, or one started by exec. It is random, and never reused.
type ProcessID string

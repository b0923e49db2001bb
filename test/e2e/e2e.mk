# The clients that the tests of egress run in a guest, from the host's /usr.
APT_PACKAGES += curl git python3-pip ca-certificates
# Those that the tests of shared files run there.
APT_PACKAGES += python3
# The example of the Go API, which they run on the host.
SETUP += $(STAGE)/pkg/container/example
# The forwarded sockets are tried with a real agent.
APT_PACKAGES += openssh-client

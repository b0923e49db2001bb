# Real container engines for the tests, unpacked or built in $(CACHE)/engines.

ENGINES := $(CACHE)/engines
APT_PACKAGES += iptables libsqlite3-dev procps python3 util-linux
SETUP += $(addprefix $(ENGINES)/,sid bookworm nerdctl) $(CACHE)/src/lz4

# Docker 28 and containerd 2.
ENGINE_PACKAGES_sid := docker.io docker-cli docker-buildx docker-compose containerd containernetworking-plugins tini-static
# containerd 1.7.
ENGINE_PACKAGES_trixie := containerd
# Docker 20.10, containerd 1.6, and Podman with the libraries that it links. Podman
# makes no checkpoint unless a CRIU tells it its version.
ENGINE_PACKAGES_bookworm := docker.io containerd tini \
	podman conmon netavark aardvark-dns catatonit golang-github-containers-common \
	libdevmapper1.02.1 libgpgme11 libassuan0 libsubid4 \
	criu libnet1 libnl-3-200 libprotobuf-c1

$(ENGINES)/sid $(ENGINES)/trixie $(ENGINES)/bookworm: | packages
	@$(CACHED) $@ test/engines/unpack-debian $(@F) $(ENGINE_PACKAGES_$(@F))

$(ENGINES)/nerdctl:
	@$(CACHED) $@ test/engines/build-go-tools github.com/containerd/nerdctl/v2@v2.4.2 nerdctl

# Docker 29.7's daemon.
$(ENGINES)/moby:
	@$(CACHED) $@ test/engines/build-go-tools github.com/moby/moby/v2@v2.0.0-beta.23 dockerd

$(ENGINES)/cri-tools:
	@$(CACHED) $@ test/engines/build-go-tools sigs.k8s.io/cri-tools@v1.37.0 crictl critest

.PHONY: test-engines test-docker-29
test-engines: setup build $(ENGINES)/trixie
	@CSBX_TEST_ENGINES=all TEST_TIMEOUT=3h test/lab/vm-tests '$(FIRECRACKER_DIR)' '$(value RUN)' ./test/engines

test-docker-29: setup build $(ENGINES)/moby
	@CSBX_TEST_ENGINES=docker-29 TEST_TIMEOUT=3h test/lab/vm-tests '$(FIRECRACKER_DIR)' '$(value RUN)' ./test/engines

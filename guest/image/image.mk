GUEST_PROGRAMS := $(patsubst %/main.go,$(STAGE)/%,$(wildcard guest/*/main.go)) $(STAGE)/guest/launcher
GUEST_MODULES := virtio_mmio virtio_blk virtio_net virtio_console virtio_balloon \
	vmw_vsock_virtio_transport fuse overlay ext4 macvlan tun bridge
# GUEST_KERNEL is a release that `csbx-runtime --version` has printed, to take it again.
DEBIAN_KERNEL := $(CACHE)/kernel/$(or $(GUEST_KERNEL),debian)
export CSBX_TEST_KERNEL := $(DEBIAN_KERNEL)
DEBIAN_MODULES := $(DEBIAN_KERNEL)/disk
MINIMAL_KERNEL := $(CACHE)/kernel/minimal-$(shell grep ^CONFIG_ guest/image/minimal.config | sha256sum | cut -c-12)

# The tests of debian-kernel sign archives of their own.
APT_PACKAGES += gpg gpg-agent

.PHONY: guest-image kernel kernel-config kernel-packages

guest-image: $(DEBIAN_MODULES) $(GUEST_PROGRAMS)
	@mkdir -p $(STAGE)
	@guest/image/initramfs $(DEBIAN_KERNEL) '$(GUEST_MODULES)' $(GUEST_PROGRAMS) >$(STAGE)/initramfs.cpio
	@install -C -D -m 0644 -t $(BIN)/guest $(DEBIAN_KERNEL)/vmlinux $(DEBIAN_MODULES)/modules.img $(STAGE)/initramfs.cpio

$(STAGE)/guest/launcher: FORCE | build-packages
	@echo "==> Building guest/launcher"
	@mkdir -p $(@D)
	@$(MAKE) -s -B -C guest/launcher OUTPUT=$@

$(DEBIAN_KERNEL): | build-packages
	@$(CACHED) $@ guest/image/debian-kernel '$(GUEST_KERNEL)' '$(GUEST_MODULES)'

$(DEBIAN_MODULES): | $(DEBIAN_KERNEL)
	@$(CACHED) $@ guest/image/modules $(DEBIAN_KERNEL)

kernel: $(MINIMAL_KERNEL)
	install -C -D -m 0644 $</vmlinux $(BIN)/guest/vmlinux-minimal

$(MINIMAL_KERNEL): | kernel-packages
	@$(CACHED) $@ guest/image/minimal-kernel

kernel-config: kernel-packages
	@mkdir -p $(STAGE)/kernel
	@guest/image/minimal-kernel --check $(STAGE)/kernel

kernel-packages: build-packages
	@test/setup/packages bc bison flex libelf-dev

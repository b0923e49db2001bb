GUEST_PROGRAMS := $(patsubst %/main.go,$(STAGE)/%,$(wildcard guest/*/main.go)) $(STAGE)/guest/launcher
GUEST_MODULES := virtio_mmio virtio_blk virtio_net virtio_console virtio_balloon \
	vmw_vsock_virtio_transport fuse overlay ext4 macvlan tun bridge
DEBIAN_KERNEL := $(CACHE)/kernel/debian
DEBIAN_MODULES := $(DEBIAN_KERNEL)/disk
MINIMAL_KERNEL := $(CACHE)/kernel/minimal-$(shell grep ^CONFIG_ guest/image/minimal.config | sha256sum | cut -c-12)

.PHONY: guest-image kernel

guest-image: $(DEBIAN_MODULES) $(GUEST_PROGRAMS)
	@mkdir -p $(STAGE)
	@guest/image/initramfs $(DEBIAN_KERNEL) '$(GUEST_MODULES)' $(GUEST_PROGRAMS) >$(STAGE)/initramfs.cpio
	@install -C -D -m 0644 -t $(BIN)/guest $(DEBIAN_KERNEL)/vmlinux $(DEBIAN_MODULES)/modules.img $(STAGE)/initramfs.cpio

$(STAGE)/guest/launcher: FORCE | build-packages
	@echo "==> Building guest/launcher"
	@mkdir -p $(@D)
	@$(MAKE) -s -B -C guest/launcher OUTPUT=$@

$(DEBIAN_KERNEL): | build-packages
	@$(CACHED) $@ guest/image/debian-kernel

$(DEBIAN_MODULES): | $(DEBIAN_KERNEL)
	@$(CACHED) $@ guest/image/modules $(DEBIAN_KERNEL)

kernel: $(MINIMAL_KERNEL)
	install -C -D -m 0644 $</vmlinux $(BIN)/guest/vmlinux-minimal

$(MINIMAL_KERNEL): | build-packages
	@test/setup/packages bc bison flex libelf-dev
	@$(CACHED) $@ guest/image/minimal-kernel

# Debian 12 ships virtiofsd with QEMU.
APT_PACKAGES += iptables $(if $(shell grep -sx VERSION_CODENAME=bookworm /etc/os-release),,virtiofsd)

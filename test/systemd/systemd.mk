APT_PACKAGES += dbus openssl systemd
VM_TESTS += ./test/systemd

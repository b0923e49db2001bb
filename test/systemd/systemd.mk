APT_PACKAGES += dbus openssl systemd

APT_PACKAGES += dbus systemd

# Installation and packages; docs/reference/install.md describes them.

PREFIX ?= /usr/local
DIST ?= $(CURDIR)/dist
PACKAGING := $(CURDIR)/test/packaging

.PHONY: notices install uninstall package test-package

notices: build
	@$(PACKAGING)/notices $(DEBIAN_KERNEL) $(dir $(wildcard ./cmd/*/main.go ./guest/*/main.go)) >$(STAGE)/NOTICES

# Under sudo it leaves no file that the next plain make could not replace.
install: notices
	@$(PACKAGING)/files install '$(DESTDIR)' '$(PREFIX)'
	@$(if $(SUDO_UID),chown -hR --reference=. $(BIN),:)
	@$(if $(DESTDIR),:,echo '==> Next, as root: $(PREFIX)/bin/csbx-runtime install')

uninstall:
	@$(PACKAGING)/files uninstall '$(DESTDIR)' '$(PREFIX)'

package: notices
	@$(PACKAGING)/archives '$(DIST)'

# It installs a clone of the last commit, so commit first.
test-package: packages $(CACHE)/roots/busybox $(CACHE)/roots/gcc-bookworm $(addprefix $(ENGINES)/,sid bookworm nerdctl) package
	@test/setup/packages git sudo zsh
	@CSBX_TEST_DIST='$(abspath $(DIST))' test/lab/vm-tests '$(FIRECRACKER_DIR)' '$(value RUN)' ./test/packaging

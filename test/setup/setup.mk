# Root file systems and C projects for the tests. Depend on $(CACHE)/roots/NAME
# or $(CACHE)/src/PACKAGE to have one made; test/setup/root lists the names.

APT_PACKAGES += mmdebstrap dpkg-dev autoconf automake libtool
SETUP += $(addprefix $(CACHE)/,roots/busybox roots/gcc-bookworm src/zlib)

$(CACHE)/roots/%: | packages
	@$(CACHED) $@ $(AS_ROOT) test/setup/root $*

$(CACHE)/src/%: | packages
	@$(CACHED) $@ test/setup/source $*

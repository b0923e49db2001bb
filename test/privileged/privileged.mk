# Jobs that need a whole kernel.
SETUP += $(CACHE)/roots/ci-trixie

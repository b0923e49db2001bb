# Every command of the README and the guides. `make test` runs the quick pages.

APT_PACKAGES += jq sudo

.PHONY: test-guides
test-guides: setup build $(CACHE)/roots/tools-trixie $(CACHE)/roots/python-bookworm
	@CSBX_TEST_SUITES='$(HARNESSES)' TEST_TIMEOUT=2h test/lab/vm-tests '$(FIRECRACKER_DIR)' '$(value RUN)' ./test/guides

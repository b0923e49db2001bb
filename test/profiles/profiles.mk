VM_TESTS += ./test/profiles

.PHONY: test-toolchains

# Whole builds, which take long under emulation.
test-toolchains: setup build $(CACHE)/roots/tools-bookworm $(CACHE)/roots/tools-trixie
	@TEST_TIMEOUT=6h test/lab/vm-tests '$(FIRECRACKER_DIR)' '$(value RUN)' ./test/profiles/toolchains

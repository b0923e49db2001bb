.PHONY: test-toolchains

# Whole builds, which take long under emulation.
test-toolchains: setup build $(addprefix $(CACHE)/,roots/tools-bookworm roots/tools-trixie src/libyaml src/cjson)
	@TEST_TIMEOUT=6h test/lab/vm-tests '$(FIRECRACKER_DIR)' '$(value RUN)' ./test/profiles/toolchains

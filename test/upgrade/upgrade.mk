# The last release, built from the git history. docs/reference/upgrading.md says what must outlive it.

RELEASED := 3563cb619dc45a13e357f301a29e19155930f881
# It is empty where the history lacks that commit, and the tests then skip.
export CSBX_TEST_RELEASED := $(if $(shell git rev-parse -q --verify '$(RELEASED)^{commit}' 2>/dev/null),$(CACHE)/released/$(RELEASED))

$(CACHE)/released/%: | build-packages
	@$(CACHED) $@ test/upgrade/build-release $* $(CACHE)

SUITE_SETUP += $(CSBX_TEST_RELEASED)
bench: $(CSBX_TEST_RELEASED)
test-vm test-firecracker: $(if $(findstring test/upgrade,$(PACKAGES)),$(CSBX_TEST_RELEASED))

.PHONY: test-upgrade
test-upgrade: setup build $(CSBX_TEST_RELEASED)
	@test/lab/vm-tests '$(FIRECRACKER_DIR)' '$(value RUN)' ./test/upgrade

# Other people's suites, on runc and on csbx. docs/conformance.md has the results.

OUTSIDE := $(CACHE)/outside
OUTSIDE_SUITES := $(addprefix $(OUTSIDE)/,pjdfstest@0.2.2 fsx@0.3.2 runc@v1.5.3)
SUITE_SETUP += $(OUTSIDE_SUITES)

$(OUTSIDE)/runc@%: | $(CACHE)/roots/busybox $(CACHE)/roots/stress-bookworm
	@$(CACHED) $@ test/outside/build-runc $* $|

$(OUTSIDE)/%: | packages
	@$(CACHED) $@ test/outside/build-crate $*

.PHONY: test-outside
test-outside: setup build $(CACHE)/roots/stress-bookworm $(OUTSIDE_SUITES)
	@test/setup/packages bats gawk jq
	@CSBX_TEST_SUITES='$(OUTSIDE_SUITES)' TEST_TIMEOUT=3h test/lab/vm-tests '$(FIRECRACKER_DIR)' '$(value RUN)' ./test/outside

# Other people's suites, on runc and on csbx. docs/internals/conformance.md has the results.

OUTSIDE := $(CACHE)/outside
OUTSIDE_SUITES := $(addprefix $(OUTSIDE)/,pjdfstest@0.2.2 fsx@0.3.2 runc@v1.5.3)
HARNESSES := $(addprefix $(OUTSIDE)/,inspect-ai@0.3.299 swe-rex@1.4.0)
SUITE_SETUP += $(OUTSIDE_SUITES)

$(OUTSIDE)/runc@%: | $(CACHE)/roots/busybox $(CACHE)/roots/stress-bookworm
	@$(CACHED) $@ test/outside/build-runc $* $|

$(HARNESSES): | packages
	@test/setup/packages python3-venv
	@$(CACHED) $@ test/outside/install-python $(@F)

$(OUTSIDE)/%: | packages
	@$(CACHED) $@ test/outside/build-crate $*

# The guide for agents uses them too.
test-guides: $(HARNESSES)

# A run that names other tests, as CI's does, need not fetch the harnesses.
ifneq ($(filter .,$(or $(value RUN),.))$(findstring Inspect,$(value RUN))$(findstring SWEReX,$(value RUN)),)
WANTED_HARNESSES := $(HARNESSES) $(CACHE)/roots/python-bookworm
endif

.PHONY: test-outside
test-outside: setup build $(CACHE)/roots/stress-bookworm $(OUTSIDE_SUITES) $(WANTED_HARNESSES)
	@test/setup/packages bats gawk jq
	@CSBX_TEST_SUITES='$(OUTSIDE_SUITES) $(WANTED_HARNESSES)' TEST_TIMEOUT=3h test/lab/vm-tests '$(FIRECRACKER_DIR)' '$(value RUN)' ./test/outside

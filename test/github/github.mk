# What the workflows in .github run. The ci- targets are for a machine that is thrown
# away: they install Firecracker on it, and fail if that cannot boot a guest.

FIGURES := $(CURDIR)/dist/bench.txt

.PHONY: ci-firecracker ci-test ci-bench ci-docker bench-summary

ci-firecracker ci-test ci-bench ci-docker: export CSBX_VMM := firecracker

ci-firecracker: build
	$(AS_ROOT) $(BIN)/csbx-runtime install --download
	$(AS_ROOT) $(BIN)/csbx-runtime check

# Two of the long tests would not fit in a runner's memory together.
ci-test: ci-firecracker
	@$(MAKE) --keep-going test LONG=1 TEST_JOBS=1

ci-bench: ci-firecracker setup
	@mkdir -p $(dir $(FIGURES))
	@$(MAKE) bench 2>&1 | tee $(FIGURES)

bench-summary:
	@test/github/summary $(FIGURES)

ci-docker: package
	@test/github/try-docker '$(DIST)'
	@$(MAKE) demo

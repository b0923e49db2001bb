# The OCI validation suite, on runc and on csbx. docs/internals/conformance.md has the results.

RUNTIME_TOOLS := v0.9.1-0.20221107090550-2e043c6bd626

$(CACHE)/runtime-tools:
	@$(CACHED) $@ test/conformance/build-suite $(RUNTIME_TOOLS)

.PHONY: test-conformance
test-conformance: setup build $(CACHE)/runtime-tools
	@test/lab/vm-tests '$(FIRECRACKER_DIR)' '$(value RUN)' ./test/conformance

# Pods through containerd's CRI. docs/internals/conformance.md has the results.

POD_PROBE := $(STAGE)/test/pod-probe
SETUP += $(POD_PROBE) $(CACHE)/engines/cri-tools

$(POD_PROBE): test/kubernetes/testdata/probe.c | packages
	@mkdir -p $(@D)
	gcc -static -Os -s -Wall -o $@ $<

# FOCUS is a regular expression that picks some of critest's specs.
.PHONY: test-cri
test-cri: setup build $(CACHE)/engines/trixie
	@CSBX_TEST_CRI='$(or $(value FOCUS),.)' TEST_TIMEOUT=6h test/lab/vm-tests '$(FIRECRACKER_DIR)' '$(value RUN)' ./test/kubernetes

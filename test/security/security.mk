# A guest that misbehaves, and a workload that looks for a way out of its container.
SETUP += $(STAGE)/test/security/double $(STAGE)/test/security/probe

FUZZTIME ?= 2m

.PHONY: stress fuzz

stress: export CSBX_STRESS := 1
stress: setup build
	@TEST_TIMEOUT=6h test/lab/vm-tests '$(FIRECRACKER_DIR)' '$(value RUN)' ./test/security
	go test -exec $(AS_ROOT) -count 1 -timeout 2h -run '$(value RUN)' ./pkg/internal/fileserver/...

fuzz: build-packages
	@test/security/fuzz '$(FUZZTIME)' '$(value RUN)' $(FUZZFLAGS)

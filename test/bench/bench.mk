# docs/reference/performance.md describes the measures. BENCH narrows them, and LAB=1 runs
# them on Firecracker in the lab host. The file server's own need no VM: BENCH=Jobs/small/tar is one.

BENCH ?= .
BENCH_FLAGS = -test.run '^$$' -test.bench '$(value BENCH)' -test.benchtime 1x -test.timeout 0

.PHONY: bench
bench: setup build $(CACHE)/src/libyaml
	@test/setup/packages runsc git python3-pip $$([ -x /usr/bin/npm ] || echo npm)
	@go test -c -o $(STAGE)/files.test ./pkg/internal/fileserver
	@$(if $(LAB),:,cd pkg/internal/fileserver && $(AS_ROOT) env RUNS='$(RUNS)' $(STAGE)/files.test $(BENCH_FLAGS))
	@go test -c -o $(STAGE)/bench.test ./test/bench
	@$(if $(LAB),CSBX_VMM=firecracker CSBX_FIRECRACKER_DIR='$(abspath $(FIRECRACKER_DIR))' test/lab/run,test/lab/with-vmm '$(FIRECRACKER_DIR)' $(AS_ROOT)) \
		env RUNS='$(RUNS)' $(STAGE)/bench.test $(BENCH_FLAGS)

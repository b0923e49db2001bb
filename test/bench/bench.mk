# docs/performance.md describes the measures. BENCH narrows them, and LAB=1 runs
# them on Firecracker in the lab host.

BENCH ?= .
BENCH_COMMAND = $(STAGE)/bench.test -test.run '^$$' -test.bench '$(value BENCH)' -test.benchtime 1x -test.timeout 0

.PHONY: bench
bench: setup build $(CACHE)/src/libyaml
	@test/setup/packages runsc
	@go test -c -o $(STAGE)/bench.test ./test/bench
	@$(if $(LAB),CSBX_VMM=firecracker CSBX_FIRECRACKER_DIR='$(abspath $(FIRECRACKER_DIR))' test/lab/run,test/lab/with-vmm '$(FIRECRACKER_DIR)' $(AS_ROOT)) \
		env RUNS='$(RUNS)' $(BENCH_COMMAND)

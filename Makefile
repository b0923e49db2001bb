# docs/internals/development.md describes the targets.

SHELL := /bin/bash
.SHELLFLAGS := -euo pipefail -c
.DEFAULT_GOAL := build
.NOTPARALLEL:
MAKEFLAGS += --no-print-directory

CACHE ?= $(HOME)/.cache/csbx
override CACHE := $(abspath $(CACHE))
BIN := $(CURDIR)/bin
STAGE := $(BIN)/.stage
AS_ROOT := $(CURDIR)/test/setup/as-root
CACHED := $(CURDIR)/test/setup/cached

# sudo drops Go from PATH, and an ordinary user's PATH lacks sbin.
export PATH := $(PATH):/usr/local/go/bin:/usr/sbin:/sbin
# gRPC's tracing would bring HTML templates, and 3.4 MB, into the shim.
export GOFLAGS := -buildvcs=false -trimpath -tags=seccomp,netgo,osusergo,runc_nocriu,urfave_cli_no_docs,grpcnotrace
export CSBX_TEST_BIN := $(BIN)
export CSBX_TEST_CACHE := $(CACHE)

# The included files append to these: Debian packages and files that `setup`
# provides, and what only the long suites need.
BUILD_PACKAGES := gcc libc6-dev libseccomp-dev pkg-config kmod xz-utils zstd e2fsprogs
APT_PACKAGES := mount qemu-system-x86 busybox-static runc iproute2 nftables sqlite3 xfsprogs
SETUP :=
SUITE_SETUP :=

include $(wildcard guest/image/*.mk test/*/*.mk)

COMMANDS := $(patsubst cmd/%/main.go,%,$(wildcard cmd/*/main.go))
# The name that the shim is called by pins a profile.
SHIM_LINKS := $(patsubst %,containerd-shim-csbx-%-v2,c-build c-run c-debug)
# The slowest packages come first, so that the others run beside them.
UNIT_TESTS := $(patsubst %,./%/...,pkg/internal/fileserver cmd pkg guest profiles test/internal)
PACKAGES ?= $(addprefix ./test/,e2e engines security privileged profiles systemd kubernetes)
RUN ?= .
COMMIT := $(shell git describe --always --dirty 2>/dev/null || echo unknown)
LINTER := $(CACHE)/tools/golangci-lint-v2.15.0

# Only the programs that link libseccomp use cgo. All are static.
CGO_PROGRAMS := cmd/csbx-runtime guest/agent pkg/container/example
cgo = $(filter $(CGO_PROGRAMS),$*)
$(STAGE)/cmd/%: LINK = -X github.com/csbx/csbx/pkg/container.commit=$(COMMIT)
$(STAGE)/%: FORCE
	@echo "==> Building $*"
	@CGO_ENABLED=$(if $(cgo),1,0) go build -o $@ \
		-ldflags '-s -w $(LINK) $(if $(cgo),-linkmode external -extldflags -static)' ./$*

.PHONY: build build-packages packages setup setup-suites demo test test-unit test-vm test-firecracker lint vet golangci-lint linter clean FORCE

# Snapshots are keyed on file identity, so `install -C` leaves unchanged files alone.
build: build-packages guest-image $(COMMANDS:%=$(STAGE)/cmd/%)
	@for name in $(COMMANDS); do install -C -m 0755 $(STAGE)/cmd/$$name $(BIN)/$$name; done
	@for name in $(SHIM_LINKS); do ln -sfn containerd-shim-csbx-v2 $(BIN)/$$name; done

build-packages:
	@test/setup/packages $(BUILD_PACKAGES)

packages:
	@test/setup/packages $(BUILD_PACKAGES) $(APT_PACKAGES)

setup: packages $(SETUP)

setup-suites: $(SUITE_SETUP)

demo: build
	@test/setup/packages qemu-system-x86 busybox-static
	@test/lab/with-vmm '$(FIRECRACKER_DIR)' $(AS_ROOT) test/demo/demo.sh

test: setup build test-unit test-vm

# By default each process would sleep for a second as it exits.
test-unit: export GORACE := atexit_sleep_ms=0
test-unit: setup
	go test -race -vet=off -timeout 30m -exec $(AS_ROOT) -run '$(value RUN)' $(UNIT_TESTS)

test-vm: export CSBX_TEST_QUICK := $(if $(LONG)$(filter-out .,$(value RUN)),,1)
test-vm: setup build
	@test/lab/vm-tests '$(FIRECRACKER_DIR)' '$(value RUN)' $(PACKAGES)

test-firecracker: setup build
	@test/lab/firecracker-tests '$(FIRECRACKER_DIR)' '$(value RUN)' $(PACKAGES)

lint: vet golangci-lint

golangci-lint: build-packages linter
	$(LINTER)/golangci-lint run ./...

vet: build-packages
	go vet ./...

linter: $(LINTER)

$(LINTER):
	@$(CACHED) $@ sh -c 'CGO_ENABLED=0 GOGC=400 GOBIN=$$0 go install -gcflags=all=-dwarf=false -gcflags=std= -ldflags=-s \
		github.com/golangci/golangci-lint/v2/cmd/golangci-lint@v2.15.0'

clean:
	rm -rf bin dist

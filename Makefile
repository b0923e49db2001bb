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

# The included files append to these: packages and files that `setup`
# provides, and what only the long suites need.
BUILD_PACKAGES := gcc libc6-dev libseccomp-dev pkg-config kmod xz-utils zstd e2fsprogs debian-archive-keyring
APT_PACKAGES := mount qemu-system-x86 busybox-static runc iproute2 nftables sqlite3 xfsprogs
SETUP :=
SUITE_SETUP :=

include $(wildcard guest/image/*.mk test/*/*.mk)

COMMANDS := $(patsubst cmd/%/main.go,%,$(wildcard cmd/*/main.go))
# The name that the shim is called by pins a profile.
SHIM_LINKS := $(patsubst %,containerd-shim-csbx-%-v2,c-build c-run c-debug)
# The slowest packages come first, so that the others run beside them.
UNIT_TESTS := $(patsubst %,./%/...,pkg/internal/fileserver cmd pkg guest profiles test/internal test/github)
PACKAGES ?= $(addprefix ./test/,e2e engines security privileged profiles systemd kubernetes guides)
RUN ?= .
COMMIT := $(shell git describe --always --dirty 2>/dev/null || echo unknown)

# Depend on $(TOOLS)/NAME-VERSION to have the Go package TOOL_NAME built there.
TOOLS := $(CACHE)/tools
TOOL_golangci-lint := github.com/golangci/golangci-lint/v2/cmd/golangci-lint
TOOL_actionlint := github.com/rhysd/actionlint/cmd/actionlint
TOOL_govulncheck := golang.org/x/vuln/cmd/govulncheck
LINTER := $(TOOLS)/golangci-lint-v2.15.0
ACTIONLINT := $(TOOLS)/actionlint-v1.7.12
GOVULNCHECK := $(TOOLS)/govulncheck-v1.10.0

# Only the programs that link libseccomp use cgo. All are static.
CGO_PROGRAMS := cmd/csbx-runtime guest/agent pkg/container/example
cgo = $(filter $(CGO_PROGRAMS),$*)
$(STAGE)/cmd/%: LINK = -X github.com/csbx/csbx/pkg/container.commit=$(COMMIT)
$(STAGE)/%: FORCE
	@echo "==> Building $*"
	@CGO_ENABLED=$(if $(cgo),1,0) go build -o $@ \
		-ldflags '-s -w $(LINK) $(if $(cgo),-linkmode external -extldflags -static)' ./$*

.PHONY: build build-packages packages setup setup-suites demo test test-unit test-vm test-firecracker lint vet golangci-lint actionlint linter vulncheck clean FORCE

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

lint: vet golangci-lint actionlint

golangci-lint: build-packages $(LINTER)
	$(LINTER)/golangci-lint run ./...

actionlint: $(ACTIONLINT)
	$</actionlint .github/workflows/*.yml

vet: build-packages
	go vet ./...
	@mkdir -p $(STAGE)
	@$(MAKE) -s -B -C guest/launcher OUTPUT=$(STAGE)/strict-launcher STRICT=-Werror

linter: $(LINTER) $(ACTIONLINT)

# It asks Go's database on the internet, or the copy at the URL in VULNDB.
vulncheck: build-packages $(GOVULNCHECK)
	@test/github/vulncheck $(GOVULNCHECK)/govulncheck $(if $(VULNDB),-db '$(VULNDB)') ./cmd/... ./guest/... ./pkg/...

$(TOOLS)/%:
	@$(CACHED) $@ sh -c 'CGO_ENABLED=0 GOGC=400 GOBIN=$$0 go install -gcflags=all=-dwarf=false -gcflags=std= -ldflags=-s \
		$(TOOL_$(firstword $(subst -v, ,$*)))@v$(lastword $(subst -v, ,$*))'

clean:
	rm -rf bin dist

# docs/internals/development.md describes the jobs. Their logic is in test/github.
name: Test

on:
  push:
    branches: [main]
  pull_request:
  schedule:
    # Vulnerabilities are found, and Debian moves on, with no change here.
    - cron: "17 5 * * 1"
  workflow_dispatch:

permissions:
  contents: read

concurrency:
  group: ${{ github.workflow }}-${{ github.ref }}
  cancel-in-progress: ${{ github.event_name == 'pull_request' }}

jobs:
  tests:
    name: Tests on KVM
    runs-on: ubuntu-24.04
    timeout-minutes: 150
    steps:
      - uses: actions/checkout@3d3c42e5aac5ba805825da76410c181273ba90b1 # v7.0.1
        with:
          persist-credentials: false
      - uses: ./.github/actions/go
      # The tests compare csbx with runc, whose containers would swap instead of running out of memory.
      - run: sudo swapoff --all
      - run: test/setup/in-debian make ci-test

  benchmarks:
    name: Benchmarks on KVM
    runs-on: ubuntu-24.04
    timeout-minutes: 150
    steps:
      - uses: actions/checkout@3d3c42e5aac5ba805825da76410c181273ba90b1 # v7.0.1
        with:
          persist-credentials: false
          fetch-depth: 0 # The last release is built too, for comparison.
      - uses: ./.github/actions/go
      - run: sudo swapoff --all
      - run: test/setup/in-debian make ci-bench
      - if: ${{ !cancelled() && hashFiles('dist/bench.txt') != '' }}
        run: make -s bench-summary >>"$GITHUB_STEP_SUMMARY"

  ubuntu:
    name: Docker on Ubuntu, on KVM
    runs-on: ubuntu-24.04
    timeout-minutes: 45
    steps:
      - uses: actions/checkout@3d3c42e5aac5ba805825da76410c181273ba90b1 # v7.0.1
        with:
          persist-credentials: false
      - uses: ./.github/actions/go
      - run: make ci-docker

  vulnerabilities:
    name: Known vulnerabilities
    runs-on: ubuntu-24.04
    timeout-minutes: 20
    steps:
      - uses: actions/checkout@3d3c42e5aac5ba805825da76410c181273ba90b1 # v7.0.1
        with:
          persist-credentials: false
      - uses: ./.github/actions/go
      - run: make vulncheck

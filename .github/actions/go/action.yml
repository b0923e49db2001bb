name: Go
description: Installs the latest patch release of the Go that go.mod names.

runs:
  using: composite
  steps:
    - uses: actions/setup-go@4a3601121dd01d1626a1e23e37211e3254c1c06c # v6.4.0
      with:
        # go-version-file would take the first release, which lacks the security fixes.
        go-version: "1.26"
        check-latest: true
        # Packages must not be built from what another run has left.
        cache: false

version: "2"

run:
  build-tags: [seccomp, netgo, osusergo, runc_nocriu]
  allow-serial-runners: true

linters:
  default: standard
  enable: [errorlint, revive]
  settings:
    revive:
      rules:
        - name: exported
        - name: package-comments
  exclusions:
    # Unchecked Close, Flush, Remove and printing.
    presets: [std-error-handling]

formatters:
  enable: [gofmt]

issues:
  max-issues-per-linter: 0
  max-same-issues: 0

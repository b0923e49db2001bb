#!/bin/bash
# Compiles and runs three C programs, each in a microVM of its own under the
# profile c-build. Run it through `make demo`.
set -euo pipefail

here=$(realpath "$(dirname "$0")")
runtime=${CSBX_TEST_BIN:-$here/../../bin}/csbx-runtime

# The state, the snapshots and the reports go with the demo.
work=$(mktemp -d /var/tmp/csbx-demo.XXXXXX)
trap 'rm -rf "$work"' EXIT
export CSBX_DATA_DIR=$work/data
csbx() { "$runtime" --root "$work/state" "$@"; }
install -d -m 0777 "$work/src"
install -m 0644 "$here"/*.c "$work/src"
cd "$work/src"

# show NAME TITLE STATUS EVENT runs NAME.c, and checks how it ended.
show() {
	local name=$1 title=$2 want=$3 event=$4 status=0 report
	local command="gcc -o $name $name.c && exec ./$name"
	printf '\n==> %s\n$ csbx-runtime do -- sh -c '\''%s'\''\n' "$title" "$command"
	csbx do --name "$name" -- sh -c "$command" </dev/null || status=$?
	report=$(csbx report "$name")
	if [ $status != "$want" ] || [[ $report != *"$event"* ]]; then
		printf '%s\n==> FAILED: expected status %s with %s, and got %s\n' "$report" "$want" "$event" $status >&2
		exit 1
	fi
	[ "$name" != honest ] || echo "host kernel:  $(uname -r)"
	echo "exit status $status"
}

show honest "An honest program. The first run also boots the guest." 0 '"events": []'
show forbidden "A forbidden system call." 159 '"detail": "ptrace"'
printf '$ csbx-runtime report forbidden\n%s\n' "$(csbx report forbidden)"
show forkloop "A fork loop." 1 '"kind": "pids-limit"'
printf '\n==> Done. The binaries went with their overlays; the directory holds only: %s\n' "$(echo *)"

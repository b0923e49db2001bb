// Package engines tests csbx under real Docker, containerd, nerdctl and Podman.
//
// Each case runs twice, in two hosts that differ only in their runtime. What it
// observes on csbx must equal what it observes on runc, and where the right
// answer does not depend on the engine, the case states it too.
//
// By default the newest Docker and containerd run the short cases, and Podman,
// nerdctl and Docker 20.10, which has the stock shim, the smoke cases.
// CSBX_TEST_ENGINES=all runs every case on every engine but Docker 29, and
// CSBX_TEST_ENGINES=docker-29 on that one.
package engines

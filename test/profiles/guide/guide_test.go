// Package guide follows docs/guides/finding-bugs.md on Docker.
package guide

import (
	"fmt"
	"regexp"
	"strings"
	"testing"

	"github.com/csbx/csbx/test/internal/daemon"
	"github.com/csbx/csbx/test/internal/fixture"
)

// step finds a block of commands, and the output that follows it, if any.
var step = regexp.MustCompile("(?s)```sh\n(.*?)```\n(?:\n```text\n(.*?)```)?")

// varying finds addresses, pids, frames' numbers and the length that the fuzzer came to.
var varying = regexp.MustCompile(`0x[0-9a-f]+|==\d+==|#\d+|= 33`)

// pattern matches the output that the page shows, in which ... stands for any text.
func pattern(shown string) *regexp.Regexp {
	text := varying.ReplaceAllString(regexp.QuoteMeta(shown), `[^\n]+?`)
	return regexp.MustCompile(`(?s)^` + strings.NewReplacer(`\.\.\.`+"\n", ".*", `\.\.\.`, ".*").Replace(text) + `$`)
}

func TestTheGuideToFindingBugs(t *testing.T) {
	h := daemon.NewHost(t, "sid")
	h.StartContainerd(t, "")
	const runtime = `"csbx-%[2]s": {"path": %[1]q, "runtimeArgs": ["--profile", %[2]q]}`
	program := daemon.Bin(t, "csbx-runtime")
	h.StartDocker(t, `{"runtimes": {`+fmt.Sprintf(runtime, program, "c-build")+","+fmt.Sprintf(runtime, program, "c-debug")+"}}")

	// These stand in for the first step, which needs a registry and a repository.
	h.Must(t, "docker", "load", "-i", daemon.Image{Name: "docker.io/library/c-tools:latest", Root: "tools-trixie", Exclude: []string{
		"./var/lib", "./var/cache", "perl*", "cmake*", "valgrind", "cc1*", "lto1", "*lto-dump*", "libLLVM[A-Z]*.a", "./usr/include/llvm*",
	}}.Save(t))
	h.Must(t, "cp", "-RT", daemon.Cached(t, "src/zlib"), "zlib")

	steps := step.FindAllStringSubmatch(fixture.ReadFile(t, "../../../docs/guides/finding-bugs.md"), -1)
	if len(steps) != 6 {
		t.Fatalf("the page has %d steps, and this test knows 6", len(steps))
	}
	for _, s := range steps[1:] {
		got := h.Run(t, "", "sh", "-c", "exec 2>&1; sudo() { \"$@\"; }; cd zlib\n"+s[1])
		if got.Status != 0 || !pattern(s[2]).MatchString(got.Stdout) {
			t.Errorf("%s%v\nwant:\n%s", s[1], got, s[2])
		}
	}
}

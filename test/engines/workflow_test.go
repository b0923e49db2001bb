package engines

import (
	"fmt"
	"strings"

	"github.com/csbx/csbx/test/internal/fixture"
)

func classicBuilder(s *session) { s.build("DOCKER_BUILDKIT=0") }

func buildKit(s *session) {
	if !s.viaShim {
		s.t.Skip("Docker 20.10's BuildKit has no setting for its runtime")
	}
	s.build("DOCKER_BUILDKIT=1")
}

func (s *session) build(builder string) {
	s.write("input", "input")
	s.write("Dockerfile", "FROM "+busybox+`
COPY input /input
RUN mkdir /out && cp /input /proc/sys/kernel/random/boot_id /out/ && ip route | grep -c ^default >/out/routes
`)
	s.host.Must(s.t, "env", builder, "docker", "build", "--no-cache", "-t", "built", s.dir)
	s.must("create --name main built")
	s.must("cp main:/out", s.dir)
	s.want("the step's output", s.read("out/input"), "input")
	s.want("the step's default routes", s.read("out/routes"), 1)
	s.want("the step ran on the host's kernel", s.sharesKernel(s.read("out/boot_id")), !s.csbx)
}

// actionsJob makes the calls that GitHub's runner makes for a job with a
// container and a service.
func actionsJob(s *session) {
	s.write("Makefile", "greet: main.o greeting.o\n\tgcc -o $@ $^\n%.o: %.c\n\tgcc -c $<\n")
	s.write("main.c", "int puts(const char *);\nconst char *greeting(void);\nint main(void) { puts(greeting()); }\n")
	s.write("greeting.c", `const char *greeting(void) { return "built in the job"; }`)

	s.must("network create --label job github_network")
	s.must("create --name main --label job --workdir /__w --network github_network -e HOME=/github/home -e CI=true",
		"-v", s.listen("docker.sock")+":/var/run/docker.sock", "-v", s.dir+":/__w", "--entrypoint", "tail", gcc, "-f", "/dev/null")
	s.must("start main")
	s.must("create --name service --label job --network github_network --network-alias web -p 80 --health-interval 2s --health-retries 100",
		"--health-cmd", "wget -qO- http://127.0.0.1", busybox, "sh", "-c", serve)
	s.must("start service")
	s.waitFor("the service", "healthy", func() string { return s.inspect("service", "{{.State.Health.Status}}") })

	// The runner writes each step to the workspace just before it runs it.
	step := func(script string) fixture.Result {
		s.write("step.sh", script)
		return s.try("exec -i --workdir /__w -e GITHUB_OUTPUT=/__w/output main bash -e /__w/step.sh")
	}
	s.want("the build step", step("test -S /var/run/docker.sock; make -s; ./greet"), fixture.Result{Stdout: "built in the job\n"})
	s.want("the service step", step(`exec 3<>/dev/tcp/web/80; printf 'GET / HTTP/1.0\r\n\r\n' >&3; echo "page=$(tail -n 1 <&3)" >>$GITHUB_OUTPUT`), fixture.Result{})
	s.want("a failing step", step("echo failed >&2; exit 9"), fixture.Result{Stderr: "failed\n", Status: 9})

	s.want("the step's output", s.read("output"), "page=served")
	s.want("the artefact, on the host", s.host.Must(s.t, s.path("greet")), "built in the job")
	s.must("rm --force main service")
	s.must("network rm github_network")
}

func compose(s *session) {
	s.write("compose.yaml", fmt.Sprintf(`
services:
  web:
    image: %[1]s
    command: [sh, -c, %[2]q]
  client:
    image: %[1]s
    depends_on: [web]
    volumes: [".:/w"]
    command: [sh, -c, "until wget -qO /w/page http://web; do sleep 0.2; done; exit 3"]
`, busybox, serve))
	s.upAndDown("test")
	s.want("the page", s.read("page"), "served")
}

// upAndDown runs compose.yaml until its client has exited with 3.
func (s *session) upAndDown(name string) {
	project := "compose -p " + name + " -f " + s.path("compose.yaml")
	if result := s.try(project + " up --exit-code-from client"); result.Status != 3 {
		s.t.Errorf("compose up: got %v, want exit code 3", result)
	}
	s.must(project + " down")
}

const forbiddenCall = `#include <sys/ptrace.h>
int puts(const char *);
int main(int argc, char **argv) { return argc > 1 ? ptrace(PTRACE_TRACEME, 0, 0, 0) : puts("compiled") < 0; }
`

func verdictUnderCBuild(s *session) {
	result := s.feed(forbiddenCall, "run --rm -i --runtime csbx-c-build -w /tmp", gcc, "sh", "-ec",
		"gcc -x c -o program -; ./program; exec ./program forbidden")
	s.want("stdout", result.Stdout, "compiled\n")
	s.wantMatch("the verdict", result.Stderr, `csbx.*ptrace`)
	s.want("exit code, for SIGSYS", result.Status, 159)
}

// besideRunc picks each container's runtime by name, as a user does.
func besideRunc(s *session) {
	s.write("in", "from the host")
	s.must("network create test")
	s.startServer("web", "--runtime runc --network test")
	output := s.must("run --rm --runtime csbx --network test -v "+s.dir+":/w", busybox, "sh", "-ec",
		"cat /w/in /proc/sys/kernel/random/boot_id; wget -qO /w/out http://web")
	s.want("the file was read", strings.HasPrefix(output, "from the host"), true)
	s.want("the page, on the host", s.read("out"), "served")
	s.want("the kernel is the host's", s.sharesKernel(output), false)
}

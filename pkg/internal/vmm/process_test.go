package vmm

import (
	"errors"
	"os/exec"
	"testing"
)

func TestAbandonSaysWhetherTheVMMHadDied(t *testing.T) {
	start := func(script string) *Process {
		p, err := StartProcess("it", exec.Command("/bin/sh", "-c", script), nil)
		if err != nil {
			t.Fatal(err)
		}
		return p
	}
	dead := start("echo farewell; kill -KILL $$")
	<-dead.Done()
	for p, want := range map[*Process]string{
		dead:                        "it ended (signal: killed); its last output: farewell (refused)",
		start("exec /bin/sleep 1d"): "refused",
	} {
		if err := p.Abandon(errors.New("refused")); err.Error() != want {
			t.Errorf("got %q, want %q", err, want)
		}
		<-p.Done()
	}
}

package profiles

import (
	"os/exec"
	"testing"

	"github.com/csbx/csbx/test/internal/fixture"
)

func TestDoSeesTheHostsEdits(t *testing.T) {
	b, folder := fixture.Idle(t), t.TempDir()
	onHost := func(script string) {
		t.Helper()
		cmd := exec.Command("sh", "-ec", script)
		cmd.Dir = folder
		fixture.Check(t, cmd.Run())
	}
	onHost("mkdir sub; echo one | tee a.c b.c sub/c.c >run.sh")
	do := b.Command("do", "--name", b.ID, "--", "sleep", "86400")
	do.Dir = folder
	fixture.Check(t, do.Start())
	t.Cleanup(func() { b.Call("kill", b.ID, "KILL"); _ = do.Wait() })
	fixture.Eventually(t, "the sandbox runs", func() bool { return b.Exec("true").Status == 0 })

	const look = `cat a.c b.c sub/c.c new.c 2>/dev/null; ls; stat -c %a run.sh`
	wantOutput(t, b.Exec("echo mine >a.c; "+look), "mine one one a.c b.c run.sh sub 644")
	onHost("sed -i s/one/two/ a.c b.c; echo new >new.c; mv sub old; mkdir sub; echo three >sub/c.c; chmod 755 run.sh")
	wantOutput(t, b.Exec(look), "mine two three new a.c b.c new.c old run.sh sub 755")
	wantOutput(t, b.Exec(`[ $(stat -c %W a.c) -gt 0 -a $(stat -c %W b.c) -gt 0 ] && echo born`), "born")
}

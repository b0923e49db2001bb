package run

import (
	"os"
	"path/filepath"
	"testing"
	"time"

	"github.com/containerd/console"
	"golang.org/x/sys/unix"

	"github.com/csbx/csbx/guest/internal/launcher"
	"github.com/csbx/csbx/pkg/protocol"
)

// Each case also shows what gets through with no run, or in the run's own directory.
func TestRunsKeepApart(t *testing.T) {
	const (
		// The container needs a /proc of its own pid namespace, and a directory for any user.
		setUp    = `mount -t proc proc /proc; mkdir -p /shared; mount -t tmpfs tmpfs /shared; cd /shared; mkfifo -m 666 ready; u="/probe as 1000" root="/probe as 0"; `
		everyWay = "signal memory descriptor environment limit nice group io affinity scheduler parameters attributes shm sem msg mq socket score .\n"
		anyUse   = "read write truncate empty chmod fchmod times ftimes link remove .\n"
		// neighbour starts a scratch run, whose directory is $dir.
		neighbour = `$r --scratch sh -c 'echo secret >file; pwd; exec sleep 86400' >ready & read dir <ready; `
	)
	for name, tc := range map[string]struct{ script, output string }{
		"from another run": {
			`$u $r /probe listen >ready & read pid <ready; $u $r /probe reach $pid; $u $r --scratch /probe reach $pid; $u /probe reach $pid`, ".\n.\n" + everyWay,
		},
		"from the judge": {
			`$root /probe listen >ready & read pid <ready; for run in $r "$r --scratch" ""; do $root $run /probe reach $pid; done`, "score .\n.\n" + everyWay,
		},
		"from the waiter": {`$r sh -c 'kill -KILL $PPID || echo denied' 2>/dev/null`, "denied\n"},
		"from a younger process": {
			`$r sh -c 'echo >ready; read pid <ready; taskset -p 1 $pid >/dev/null' & read line <ready
			sleep 86400 & before=$(taskset -p $!); echo $! >ready; wait %1; [ "$before" = "$(taskset -p $!)" ] && echo same`, "same\n",
		},
		"not from itself": {`$u $r /probe self; rm -r b; $r /probe self; $u $r --scratch /probe self; $r --scratch /probe self`, ".\n.\n.\n.\n"},

		"files outside a scratch directory": {`>file; $r --scratch /probe change $PWD/file; $r /probe change file`, "read .\n" + anyUse},
		"files inside it":                   {`$r --scratch sh -c '>$TMPDIR/file; exec /probe change file'`, "read write truncate empty link remove .\n"},
		"new files outside it": {
			`for dir in "" /shared /dev/shm /.csbx/scratch; do $r --scratch mkdir $dir/new 2>/dev/null && rmdir $dir/new && echo $dir; done; ls`, "ready\n",
		},
		"another's scratch directory": {
			"$u " + neighbour + `for run in "$r --scratch" "$u $r --scratch" "$u $r"; do $run /probe change $dir/file; done
			$r --scratch ls $dir /.csbx/scratch 2>/dev/null; $u /bin/cat $dir/file`, ".\n.\nchmod times .\nsecret\n",
		},
		"the names of scratch directories": {
			neighbour + `$r sh -c 'cat /.csbx/scratch/*/file || ls /.csbx/scratch || echo hidden' 2>/dev/null; cat /.csbx/scratch/*/file`, "hidden\nsecret\n",
		},
		"its own stdio by name": {`echo in >in; $r --scratch sh -c 'cat /dev/stdin >/dev/stdout; echo x >/dev/stdin' <in >out 2>/dev/null; cat in out`, "in\nin\n"},
		"TMPDIR and cores":      {`TMPDIR=/tmp $r --scratch sh -c '[ $TMPDIR = $PWD ] && env | grep -c ^TMPDIR; ulimit -Hc'; $r sh -c 'echo "[$TMPDIR]"'`, "1\n0\n[]\n"},
	} {
		t.Run(name, func(t *testing.T) {
			p := profile()
			p.Workload.Filter = filter(unix.SECCOMP_RET_ALLOW, 0)
			p.StepDown.Filter = p.Workload.Filter
			c := create(t, p, setUp+tc.script)
			if c.run(); c.output.String() != tc.output {
				t.Errorf("got\n%swant\n%s", &c.output, tc.output)
			}
			// The container's end has killed those that were still going, and their waiters.
			if left, _ := os.ReadDir(launcher.Scratch); len(left) > 0 {
				t.Errorf("%v is left", left)
			}
		})
	}
}

func TestARunOpensNoTerminalButItsOwn(t *testing.T) {
	c := create(t, profile(), "")
	defer c.run()
	master, name, err := console.NewPty()
	check(t, err)
	defer master.Close()
	const open = `$r --scratch sh -c "echo opened <$t" 2>/dev/null`
	if _, output := c.exec(Request{}, "t="+name+"; "+open+"; echo .; "+open+" <>$t"); output != ".\nopened\n" {
		t.Errorf("got %q", output)
	}
}

func TestAScratchDirectoryIsGoneWhenTheRunAroundItEnds(t *testing.T) {
	c := create(t, profile(), "")
	defer c.run()
	request := Request{Limits: protocol.Limits{Output: 1, WallClock: time.Hour}, Contained: true}
	r, _ := c.execArgs(request, launcher.Run, "--scratch", "sh", "-c", "mkdir $(seq 3000); exec yes")
	if left, _ := filepath.Glob(launcher.Scratch + "/*"); r.Exit.Status != 137 || len(left) > 0 {
		t.Errorf("%v is left after %+v", left, r)
	}
}

package security

import (
	"fmt"
	"os"
	"path/filepath"
	"strings"
	"testing"
	"time"

	"golang.org/x/sys/unix"

	"github.com/csbx/csbx/test/internal/fixture"
)

// counting prints every number once, and makes a folder of that name in a volume.
const counting = "n=0; while mkdir -p /data/$((n += 1)); do echo $n; sleep 0.2; done"

// usedBytes is how much of a file system is taken, by files with no name too.
func usedBytes(t *testing.T, dir string) int64 {
	var fs unix.Statfs_t
	fixture.Check(t, unix.Statfs(dir, &fs))
	return int64(fs.Blocks-fs.Bfree) * fs.Bsize
}

// spooledBytes is the room that Firecracker's snapshots take.
func spooledBytes() (size int64) {
	files, _ := filepath.Glob(filepath.Join(fixture.DataDir(), "scratch", "*", "*"))
	for _, file := range files {
		if info, err := os.Stat(file); err == nil {
			size += info.Size()
		}
	}
	return size
}

// expectOneImage checks that the folder's disk holds a checkpoint and nothing else.
func expectOneImage(t *testing.T, dir string) os.FileInfo {
	t.Helper()
	entries, err := os.ReadDir(dir)
	fixture.Check(t, err)
	info, err := os.Stat(filepath.Join(dir, fixture.CheckpointFile))
	fixture.Check(t, err)
	if used := usedBytes(t, dir); len(entries) != 1 || used > info.Size()+1<<20 {
		t.Errorf("beside a checkpoint of %d bytes, the disk has %v in %d bytes", info.Size(), entries, used)
	}
	return info
}

func TestAKillAtAnyMomentOfACheckpoint(t *testing.T) {
	b := shell(t, counting)
	data, log := b.Volume("/data"), debug(b)
	image := fixture.Mount(t, b.Dir+"/image", "tmpfs", "mode=700")
	expectClean := watchHost(t, b)
	first := b.Start()
	first.AwaitOutput("1\n")
	save := []string{"checkpoint", "--leave-running", "--image-path", image, b.ID}
	began := time.Now()
	b.Must(save...)
	took := time.Since(began)

	descriptors := func() (count int) {
		for _, r := range []role{monitor, vmm} {
			open, _ := os.ReadDir(proc(find(t, r), "fd"))
			count += len(open)
		}
		return count
	}
	b.Output("true")
	open := descriptors()
	// The log's phases are sure to be met. The times fall between and after them.
	moments := []func(*background){
		func(cli *background) { cli.awaitText(t, log, "phase: guest detached") },
		func(cli *background) { cli.awaitText(t, log, "phase: guest saved") },
	}
	steps := map[bool]int{false: 5, true: 40}[fixture.Stress()]
	for n := range steps {
		moments = append(moments, func(*background) { time.Sleep(took * time.Duration(n) / time.Duration(steps)) })
	}
	kept := 0
	for _, reach := range moments {
		old := expectOneImage(t, image)
		fixture.Check(t, os.Truncate(log, 0))
		cli := inBackground(t, b, save...)
		reach(cli)
		fixture.Check(t, unix.Kill(cli.pid, unix.SIGKILL))
		cli.wait()
		b.Output("true")
		fixture.Eventually(t, "the snapshot's files and sockets are let go", func() bool { return descriptors() <= open })
		// There may be the last whole checkpoint, a draft, and what was written between them.
		if spooled := spooledBytes(); spooled > old.Size()*3 {
			t.Errorf("beside a checkpoint of %d bytes, the snapshots take %d", old.Size(), spooled)
		}
		if os.SameFile(old, expectOneImage(t, image)) {
			kept++
		}
	}
	if kept == 0 {
		t.Error("every kill came too late")
	}
	count := strings.Count(fixture.ReadFile(t, first.StdoutPath), "\n") + 2
	first.AwaitOutput(fmt.Sprintf("\n%d\n", count+1))
	made, _ := os.ReadDir(data)
	if got := fixture.ReadFile(t, first.StdoutPath); !strings.HasPrefix(got, fixture.Seq(count)) || len(made) < count {
		t.Errorf("it has made %d folders, and printed %q", len(made), got)
	}

	// The sandbox's own processes take the container with them, but not the image.
	for _, victim := range []role{vmm, fileServer, monitor} {
		b.Must("delete", "--force", b.ID)
		b.Start().AwaitOutput("1\n")
		pid := find(t, victim)
		fixture.Check(t, os.Truncate(log, 0))
		cli := inBackground(t, b, save...)
		cli.awaitText(t, log, "phase: guest detached")
		fixture.Check(t, unix.Kill(pid, unix.SIGKILL))
		cli.wait()
		expectOneImage(t, image)
		if !fixture.Stress() {
			break
		}
	}
	b.Must("delete", "--force", b.ID)
	b.Restore(image)
	b.Output("test -d /data/1")
	b.Must("delete", "--force", b.ID)
	expectClean()
}

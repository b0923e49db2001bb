package fileserver

import (
	"errors"
	"fmt"
	"math/rand/v2"
	"path/filepath"
	"runtime"
	"strings"
	"testing"

	"golang.org/x/sys/unix"
)

// view is one copy of the tree, with the file that is held open in it.
type view struct {
	root string
	held int
}

// randomOperation returns a step that can be applied to any view. Its result is
// what the caller would see.
func randomOperation(r *rand.Rand) (name string, pathsOnly bool, apply func(*view) (string, error)) {
	pick := func() string {
		return []string{"", "", "/a", "/b", "/a/b"}[r.IntN(5)] + "/" + string(rune('a'+r.IntN(4)))
	}
	p, q := pick(), pick()
	offset, mode := int64(r.IntN(12000)), uint32(r.IntN(0o1000))
	data := []byte(strings.Repeat(string(rune('A'+r.IntN(26))), 1+r.IntN(9000)))
	write := func(flags int) func(*view) error {
		return func(v *view) error {
			fd, err := unix.Open(v.root+p, unix.O_WRONLY|unix.O_CLOEXEC|flags, mode)
			if err != nil {
				return err
			}
			_, err = unix.Pwrite(fd, data, offset)
			return errors.Join(err, unix.Close(fd))
		}
	}
	// As tar and cp do, so that the relay answers what it may.
	unpack := func(v *view) error {
		fd, err := unix.Open(v.root+p, unix.O_RDWR|unix.O_CLOEXEC|unix.O_CREAT|unix.O_EXCL, 0o600)
		if err != nil {
			return err
		}
		_, err = unix.Write(fd, data)
		err = errors.Join(err, unix.Futimes(fd, []unix.Timeval{{Sec: offset}, {Sec: offset}}), unix.Fchown(fd, 0, 0))
		if mode%2 == 0 {
			err = errors.Join(err, unix.Fchmod(fd, mode))
		}
		var st unix.Stat_t
		if mode%3 == 0 && (unix.Fstat(fd, &st) != nil || st.Mtim.Sec != offset || st.Size != int64(len(data))) {
			err = fmt.Errorf("fstat gives %+v", st)
		}
		return errors.Join(err, unix.Close(fd))
	}
	// It follows a change of the directory's names, which the guest's kernel takes for a reason to ask.
	links := func(v *view) string {
		var st unix.Stat_t
		_ = unix.Stat(filepath.Dir(v.root+p), &st)
		return fmt.Sprint(st.Nlink, st.Mode)
	}
	rename := func(flags uint) func(*view) error {
		return func(v *view) error { return unix.Renameat2(unix.AT_FDCWD, v.root+p, unix.AT_FDCWD, v.root+q, flags) }
	}
	changes := []struct {
		name  string
		apply func(*view) error
	}{
		{"create", write(unix.O_CREAT)},
		{"create anew", write(unix.O_CREAT | unix.O_EXCL)},
		{"replace", write(unix.O_CREAT | unix.O_TRUNC)},
		{"unpack", unpack},
		{"append", write(unix.O_APPEND)},
		{"rename", rename(0)},
		{"rename gently", rename(unix.RENAME_NOREPLACE)},
		{"exchange", rename(unix.RENAME_EXCHANGE)},
		{"mkdir", func(v *view) error { return unix.Mkdir(v.root+p, mode) }},
		{"rmdir", func(v *view) error { return unix.Rmdir(v.root + p) }},
		{"unlink", func(v *view) error { return unix.Unlink(v.root + p) }},
		{"link", func(v *view) error { return unix.Link(v.root+p, v.root+q) }},
		{"symlink", func(v *view) error { return unix.Symlink(q[len(q)-1:], v.root+p) }},
		{"truncate", func(v *view) error { return unix.Truncate(v.root+p, offset) }},
		{"chmod", func(v *view) error { return unix.Chmod(v.root+p, mode) }},
		{"chown", func(v *view) error { return unix.Lchown(v.root+p, int(mode), int(offset)) }},
		{"hold", func(v *view) (err error) {
			_ = unix.Close(v.held)
			v.held, err = unix.Open(v.root+p, unix.O_RDWR|unix.O_CLOEXEC, 0)
			return err
		}},
		{"held write", func(v *view) error { _, err := unix.Pwrite(v.held, data, offset); return err }},
		{"held punch", func(v *view) error {
			return unix.Fallocate(v.held, unix.FALLOC_FL_PUNCH_HOLE|unix.FALLOC_FL_KEEP_SIZE, offset, int64(len(data)))
		}},
	}
	c := changes[r.IntN(len(changes))]
	return fmt.Sprint(c.name, " ", p, " ", q), !strings.HasPrefix(c.name, "h"), func(v *view) (string, error) {
		err := c.apply(v)
		held := make([]byte, 32<<10)
		n, _ := unix.Pread(v.held, held, 0)
		return string(held[:max(n, 0)]) + links(v), err
	}
}

// runs describes a text of long runs of one byte, by where each ends.
func runs(text string) (ends []string) {
	for i := range len(text) {
		if i+1 == len(text) || text[i+1] != text[i] {
			ends = append(ends, fmt.Sprintf("%q:%d", text[i], i+1))
		}
	}
	return ends
}

// TestAgainstALocalFolder applies the same random steps to the share, from
// either side, and to a local folder.
func TestAgainstALocalFolder(t *testing.T) {
	seeds, steps := uint64(2), 600
	if stress {
		seeds, steps = 40, 3000
	}
	for seed := range seeds {
		root := seed%2 == 1
		t.Run(fmt.Sprintf("seed=%d,root=%v", seed, root), func(t *testing.T) {
			runtime.LockOSThread() // A forecast is for one thread.
			defer runtime.UnlockOSThread()
			source, s := folder(t), startSandbox(t, `"CachedDescriptors":8`)
			guest := &view{s.share(Export{Source: source, Root: root}), -1}
			host, local := &view{source, -1}, &view{folder(t), -1}
			defer func() { _, _ = unix.Close(guest.held), unix.Close(local.held) }()

			r := rand.New(rand.NewPCG(seed, 0))
			for i := range steps {
				name, pathsOnly, apply := randomOperation(r)
				side := guest
				if pathsOnly && r.IntN(3) == 0 {
					side = host
				}
				want, wantErr := apply(local)
				got, gotErr := apply(side)
				if side == host {
					s.sync()
					got = want
					if strings.HasPrefix(name, "rename") || strings.HasPrefix(name, "exchange") {
						// The kernel cannot move its entry for a folder that the host
						// has moved while it holds the lock for a rename of its own.
						snapshot(t, guest.root)
					}
				}
				if fmt.Sprint(gotErr) != fmt.Sprint(wantErr) || got != want {
					t.Fatalf("step %d, %s in %s: got %v and the held bytes %s, want %v and %s", i, name, side.root, gotErr, runs(got), wantErr, runs(want))
				}
				if r.IntN(8) == 0 {
					if want := snapshot(t, local.root); snapshot(t, guest.root) != want || snapshot(t, source) != want {
						t.Fatalf("the trees differ after step %d, %s in %s", i, name, side.root)
					}
				}
			}
		})
	}
}

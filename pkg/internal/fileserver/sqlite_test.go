package fileserver

import (
	"bufio"
	"fmt"
	"io"
	"os"
	"os/exec"
	"slices"
	"strconv"
	"strings"
	"sync"
	"sync/atomic"
	"testing"

	"github.com/sirupsen/logrus"
	logtest "github.com/sirupsen/logrus/hooks/test"
	"golang.org/x/sys/unix"
)

func sqlite(dir, script string) (string, error) {
	output, err := exec.Command("sqlite3", dir+"/db", script).CombinedOutput()
	return strings.TrimSpace(string(output)), err
}

// database makes one, and returns its directory on the host and in two sandboxes.
func database(t *testing.T, mode string, root bool) (s *sandbox, host, first, second string) {
	if _, err := exec.LookPath("sqlite3"); err != nil {
		t.Skip("sqlite3 is not installed")
	}
	s, host = startSandbox(t, ""), tmpfs(t)
	must(sqlite(host, "pragma journal_mode="+mode+"; create table rows(n)"))(t)
	return s, host, s.share(Export{Source: host, Path: "/w", Root: root}), startSandbox(t, "").share(Export{Source: host, Path: "/w"})
}

// keepOpen returns a function that inserts a row through one connection, and one that closes it.
func keepOpen(t *testing.T, dir string) (insert, end func()) {
	cmd := exec.Command("sqlite3", "-bail", dir+"/db")
	stdin, stdout := must(cmd.StdinPipe())(t), bufio.NewReader(must(cmd.StdoutPipe())(t))
	check(t, cmd.Start())
	end = sync.OnceFunc(func() {
		check(t, stdin.Close())
		check(t, cmd.Wait())
	})
	t.Cleanup(end)
	return func() {
		must(io.WriteString(stdin, "insert into rows values(0); select 1;\n"))(t)
		must(stdout.ReadString('\n'))(t)
	}, end
}

func TestADatabaseInWALModeHasOneSideAtATime(t *testing.T) {
	for _, root := range []bool{false, true} {
		log := logtest.NewGlobal()
		s, host, first, second := database(t, "wal", root)
		server := s.server
		go func() { _ = server.Wait() }()
		rows, sides := 0, []string{first, host, second}
		for _, holder := range sides {
			insert, end := keepOpen(t, holder)
			for _, visitor := range sides {
				insert()
				output, err := sqlite(visitor, "insert into rows values(1)")
				if rows++; visitor == holder {
					check(t, err)
					rows++
				} else if !strings.Contains(output, "database is locked") {
					t.Errorf("a second side got %q, %v", output, err)
				}
			}
			end()
			for _, reader := range sides {
				equal(t, "rows", must(sqlite(reader, "select count(*) from rows"))(t), strconv.Itoa(rows))
			}
		}
		for _, text := range []string{`"/w/db" is locked for this sandbox`, `"/w/db" is an SQLite database in WAL mode`} {
			eventually(t, "the log says: "+text, func() bool {
				return slices.ContainsFunc(log.AllEntries(), func(e *logrus.Entry) bool { return strings.Contains(e.Message, text) })
			})
		}
	}
}

func TestAnIndexThatIsMountedByItselfHasOneSideToo(t *testing.T) {
	s, host := startSandbox(t, ""), folder(t)
	onHost := open(t, host+"/db-shm", os.O_RDWR|os.O_CREATE)
	inGuest := open(t, s.share(Export{Source: host + "/db-shm"}), os.O_RDWR)
	use := func(f *os.File, kind int16) error { return lockRange(f, unix.F_OFD_SETLK, kind, 128, 1) }
	for _, sides := range [][2]*os.File{{onHost, inGuest}, {inGuest, onHost}} {
		check(t, use(sides[0], unix.F_RDLCK))
		wantErr(t, "the second side", use(sides[1], unix.F_RDLCK), unix.EAGAIN)
		check(t, use(sides[0], unix.F_UNLCK))
	}
}

func TestNoCommittedRowIsLost(t *testing.T) {
	for _, mode := range []string{"wal", "delete", "truncate", "persist", "memory", "off"} {
		t.Run(mode, func(t *testing.T) {
			_, host, root, bind := database(t, mode, true)
			var committed atomic.Int64
			var writers sync.WaitGroup
			for _, dir := range []string{host, root, root, bind, bind} {
				writers.Go(func() {
					for range rounds(5) {
						script := fmt.Sprintf("pragma busy_timeout=5000; pragma mmap_size=65536; pragma journal_mode=%s; insert into rows values(1)", mode)
						if output, err := sqlite(dir, script); err == nil {
							committed.Add(1)
						} else if !strings.Contains(output, "lock") {
							t.Errorf("%s: %v", output, err)
						}
					}
				})
			}
			writers.Wait()
			if committed.Load() == 0 {
				t.Error("no insert succeeded")
			}
			equal(t, "rows", must(sqlite(host, "select count(*) from rows; pragma integrity_check"))(t), fmt.Sprint(committed.Load(), "\nok"))
		})
	}
}

// Package release downloads Firecracker's official release.
package release

import (
	"archive/tar"
	"compress/gzip"
	"context"
	"crypto/sha256"
	"encoding/hex"
	"errors"
	"fmt"
	"io"
	"net/http"
	"os"
	"path/filepath"
	"regexp"
	"strings"
	"time"

	"github.com/csbx/csbx/pkg/internal/configedit"
	"github.com/csbx/csbx/pkg/internal/vmm/firecracker"
)

const (
	maxSize = 256 << 20
	// patience is how long a server may send nothing.
	patience = time.Minute
)

// Programs are what is taken from a release.
var Programs = []string{"firecracker", "jailer"}

// Release is an archive of Firecracker for one architecture.
type Release struct {
	// Tag and Architecture are part of the names in the archive.
	Tag, Architecture string
	URL               string
	SHA256            string
}

func published(tag, architecture, hash string) Release {
	const url = "https://github.com/firecracker-microvm/firecracker/releases/download/%s/firecracker-%[1]s-%s.tgz"
	return Release{Tag: tag, Architecture: architecture, URL: fmt.Sprintf(url, tag, architecture), SHA256: hash}
}

var (
	versionSyntax = regexp.MustCompile(`^v?(\d+\.\d+\.\d+)$`)
	// hashSyntax also takes the line that sha256sum prints.
	hashSyntax = regexp.MustCompile(`^(?:sha256:)?([0-9a-f]{64})(?:\s.*)?$`)
)

// Choose returns the release that an operator has pinned, or else [Official].
func Choose(version, hash string) (Release, error) {
	if version == "" && hash == "" {
		return Official, nil
	}
	number := versionSyntax.FindStringSubmatch(strings.ToLower(strings.TrimSpace(version)))
	if number == nil {
		return Release{}, fmt.Errorf("%.80q is no version of Firecracker; give --firecracker-version one such as %s", version, Official.Tag)
	}
	if err := firecracker.CheckVersion(number[1]); err != nil {
		return Release{}, err
	}
	tag := "v" + number[1]
	if tag == Official.Tag && hash == "" {
		return Official, nil
	}
	sum := hashSyntax.FindStringSubmatch(strings.ToLower(strings.TrimSpace(hash)))
	if sum == nil {
		return Release{}, fmt.Errorf("%.80q is no SHA-256; give --firecracker-sha256 the 64 hex digits that are published beside %s", hash, tag)
	}
	return published(tag, Official.Architecture, sum[1]), nil
}

// Progress is told how many bytes have come. The total is -1 if unknown.
type Progress func(done, total int64)

// Install puts the programs into dir. It unpacks nothing before the whole
// archive has matched its hash.
func (r Release) Install(ctx context.Context, dir string, progress Progress) error {
	if err := os.MkdirAll(dir, 0o755); err != nil {
		return err
	}
	configedit.RemoveDrafts(dir)
	work, err := os.MkdirTemp(dir, configedit.DraftPrefix)
	if err != nil {
		return err
	}
	defer os.RemoveAll(work)
	archive, err := os.Create(filepath.Join(work, "archive"))
	if err != nil {
		return err
	}
	defer archive.Close()
	hash := sha256.New()
	if err := download(ctx, r.URL, io.MultiWriter(archive, hash), progress); err != nil {
		return fmt.Errorf("download %s: %w", r.URL, err)
	}
	if sum := hex.EncodeToString(hash.Sum(nil)); sum != r.SHA256 {
		return fmt.Errorf("%s is not Firecracker %s: its SHA-256 is %s, not %s; nothing was installed", r.URL, r.Tag, sum, r.SHA256)
	}
	if err := r.unpack(io.NewSectionReader(archive, 0, maxSize), work); err != nil {
		return fmt.Errorf("unpack %s: %w", r.URL, err)
	}
	for _, name := range Programs {
		if err := os.Rename(filepath.Join(work, name), filepath.Join(dir, name)); err != nil {
			return err
		}
	}
	return nil
}

func download(ctx context.Context, url string, to io.Writer, progress Progress) error {
	ctx, cancel := context.WithCancelCause(ctx)
	defer cancel(nil)
	stalled := time.AfterFunc(patience, func() { cancel(fmt.Errorf("the server sent nothing for %v", patience)) })
	defer stalled.Stop()
	request, err := http.NewRequestWithContext(ctx, http.MethodGet, url, nil)
	if err != nil {
		return err
	}
	// The hash is of the compressed bytes, which the client must not undo.
	request.Header.Set("Accept-Encoding", "identity")
	response, err := http.DefaultClient.Do(request)
	if err != nil {
		return errors.Unwrap(err) // The wrapper repeats the URL.
	}
	defer response.Body.Close()
	if response.StatusCode != http.StatusOK {
		return fmt.Errorf("the server answered %s", response.Status)
	}
	buffer := make([]byte, 64<<10)
	for done := int64(0); done <= maxSize; {
		n, readErr := response.Body.Read(buffer)
		if _, err := to.Write(buffer[:n]); err != nil {
			return err
		}
		done += int64(n)
		stalled.Reset(patience)
		progress(done, response.ContentLength)
		if errors.Is(readErr, io.EOF) {
			return nil
		} else if readErr != nil {
			return readErr
		}
	}
	return fmt.Errorf("it is larger than %d MiB, which no release is", maxSize>>20)
}

func (r Release) unpack(archive io.Reader, dir string) error {
	unzipped, err := gzip.NewReader(archive)
	if err != nil {
		return err
	}
	wanted := map[string]string{}
	for _, name := range Programs {
		wanted[fmt.Sprintf("%s-%s-%s", name, r.Tag, r.Architecture)] = name
	}
	for files := tar.NewReader(unzipped); len(wanted) > 0; {
		header, err := files.Next()
		if errors.Is(err, io.EOF) {
			return errors.New("it does not hold both firecracker and jailer")
		} else if err != nil {
			return err
		}
		base := filepath.Base(header.Name)
		if name, ok := wanted[base]; ok && header.Typeflag == tar.TypeReg {
			if err := writeProgram(filepath.Join(dir, name), files); err != nil {
				return err
			}
			delete(wanted, base)
		}
	}
	return nil
}

func writeProgram(path string, content io.Reader) error {
	file, err := os.Create(path)
	if err != nil {
		return err
	}
	_, err = io.Copy(file, content)
	return errors.Join(err, file.Chmod(0o755), file.Sync(), file.Close())
}

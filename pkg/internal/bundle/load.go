// Package bundle reads and checks an OCI bundle, and splits it into what the
// host does and the spec that the guest runs.
package bundle

import (
	"bytes"
	"encoding/json"
	"errors"
	"fmt"
	"io"
	"io/fs"
	"os"
	"path/filepath"
	"strings"

	"github.com/opencontainers/runtime-spec/specs-go"
)

const (
	// ConfigName is the name of a bundle's spec.
	ConfigName = "config.json"
	// MaxConfigSize bounds a spec, a process or a set of resources, in bytes.
	MaxConfigSize = 2 << 20
)

// Load reads the spec of the bundle in dir.
func Load(dir string) (*specs.Spec, error) {
	file, err := os.Open(filepath.Join(dir, ConfigName))
	if errors.Is(err, fs.ErrNotExist) {
		return nil, fmt.Errorf("there is no %s in %s; name the bundle with --bundle, or make one with `csbx-runtime spec`", ConfigName, dir)
	}
	if err != nil {
		return nil, err
	}
	defer file.Close()
	return Read(file.Name(), file)
}

// Read parses a spec, and checks that it has the parts that all others rely on.
func Read(name string, r io.Reader) (*specs.Spec, error) {
	spec, err := Decode[specs.Spec](name, r)
	switch {
	case err != nil:
		return nil, err
	case spec.Root == nil || spec.Root.Path == "":
		return nil, fmt.Errorf("%s has no root.path; name the container's root directory there", name)
	case spec.Linux == nil:
		return nil, fmt.Errorf("%s has no linux section; csbx runs Linux containers only", name)
	}
	if spec.Linux.Resources == nil {
		spec.Linux.Resources = &specs.LinuxResources{}
	}
	if err := CheckProcess(spec.Process); err != nil {
		return nil, fmt.Errorf("%s: %w", name, err)
	}
	return spec, nil
}

// Document is a part of the OCI specification that comes as a file.
type Document interface {
	specs.Spec | specs.Process | specs.LinuxResources
}

// Decode parses a document. An error names the place.
func Decode[D Document](name string, r io.Reader) (*D, error) {
	data, err := io.ReadAll(io.LimitReader(r, MaxConfigSize+1))
	if err != nil {
		return nil, fmt.Errorf("read %s: %w", name, err)
	}
	if len(data) > MaxConfigSize {
		return nil, fmt.Errorf("%s is over the limit of %d MiB; pass large data in a mounted file", name, MaxConfigSize>>20)
	}
	if bytes.HasPrefix(data, []byte{0xff, 0xfe}) || bytes.HasPrefix(data, []byte{0xfe, 0xff}) {
		return nil, fmt.Errorf("%s is UTF-16; save it as UTF-8", name)
	}
	data = bytes.TrimPrefix(data, []byte("\ufeff"))
	document := new(D)
	err = json.Unmarshal(data, document)
	if syntax, ok := errors.AsType[*json.SyntaxError](err); ok {
		return nil, fmt.Errorf("%s:%s: %w; correct the JSON there", name, position(data, syntax.Offset), err)
	}
	if mismatch, ok := errors.AsType[*json.UnmarshalTypeError](err); ok {
		return nil, fmt.Errorf("%s:%s: the field %q cannot be a JSON %s; give it a value of type %s",
			name, position(data, mismatch.Offset), mismatch.Field, mismatch.Value, mismatch.Type)
	}
	if err != nil {
		return nil, fmt.Errorf("%s: %w", name, err)
	}
	return document, nil
}

// position returns the line and column of the byte before offset.
func position(data []byte, offset int64) string {
	before := data[:min(max(offset-1, 0), int64(len(data)))]
	return fmt.Sprintf("%d:%d", bytes.Count(before, []byte("\n"))+1, len(before)-bytes.LastIndexByte(before, '\n'))
}

// CheckProcess refuses a process that cannot be run.
func CheckProcess(process *specs.Process) error {
	switch {
	case process == nil || len(process.Args) == 0:
		return errors.New("process.args is empty; name the program to run")
	case !filepath.IsAbs(process.Cwd):
		return fmt.Errorf("process.cwd %q is not an absolute path; use one such as /", process.Cwd)
	case isDescriptorPath(process.Cwd):
		// libcontainer also checks where it ends up (CVE-2024-21626).
		return fmt.Errorf("process.cwd %q leads through a file descriptor; use a directory of the container", process.Cwd)
	}
	return nil
}

func isDescriptorPath(path string) bool {
	path = filepath.Clean(path) + "/"
	return strings.HasPrefix(path, "/dev/fd/") || strings.HasPrefix(path, "/proc/") && strings.Contains(path, "/fd/")
}

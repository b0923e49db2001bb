package shim

import (
	"context"
	"fmt"
	"net/url"
	"path/filepath"
	"strings"

	"github.com/containerd/containerd/pkg/stdio"
)

// separateFiles returns the streams to hand to containerd's process package.
//
// Given a file:// URI, that package closes the file when stdout ends, and loses
// what stderr says afterwards, such as a profile's verdict. Given two different
// paths it opens each by itself, so the file is named in two ways.
func separateFiles(ctx context.Context, streams stdio.Stdio) (stdio.Stdio, error) {
	if streams.Terminal || !strings.HasPrefix(streams.Stdout, "file:") {
		return streams, nil
	}
	uri, err := url.Parse(streams.Stdout)
	if err != nil {
		return streams, err
	}
	file, err := openOutput(ctx, "", streams.Stdout)
	if err != nil {
		return streams, fmt.Errorf("create the log file: %w", err)
	}
	streams.Stdout = uri.Path
	streams.Stderr = filepath.Dir(uri.Path) + "/./" + filepath.Base(uri.Path)
	return streams, file.Close()
}

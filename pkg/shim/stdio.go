package shim

import (
	"context"
	"fmt"
	"net/url"
	"path/filepath"
	"strings"

	"github.com/containerd/containerd/pkg/stdio"
)

// adaptStreams returns the streams to hand to containerd's process package.
func adaptStreams(ctx context.Context, requested stdio.Stdio) (stdio.Stdio, *readiness, error) {
	streams, err := separateFiles(ctx, requested)
	if err != nil {
		return streams, nil, err
	}
	return wrapLogger(streams)
}

// separateFiles is for a file:// URI. The process package would close the file
// when stdout ends, and lose what stderr says afterwards, such as a profile's
// verdict. It opens two different paths each by itself, so the file is named in two ways.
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

package shim

import (
	"fmt"
	"path/filepath"

	runcoptions "github.com/containerd/containerd/api/types/runc/options"
	runtimeoptions "github.com/containerd/containerd/api/types/runtimeoptions/v1"
	"github.com/containerd/containerd/errdefs"
	"google.golang.org/protobuf/types/known/anypb"
)

// options is what a client chose for one container.
type options struct {
	// configPath names csbx's configuration file; configBody is such a file's
	// text. CRI sends the body when its options table has no ConfigPath.
	configPath string
	configBody []byte

	// The rest comes from clients that treat every runtime as runc.
	root          string
	systemdCgroup bool
	noPivotRoot   bool
	noNewKeyring  bool
	ioUID, ioGID  int
}

// chooseOptions adds the container's configuration to the options of a create
// request. A client may send runc's options for the task, as ctr 2.0.0 to 2.0.4
// does for --no-pivot or --uidmap. The daemon then passes those on in place of the
// container's, which may name a profile.
func chooseOptions(requested *anypb.Any, ofContainer func() (*anypb.Any, error)) (options, error) {
	opts, err := parseOptions(requested)
	if err != nil || !requested.MessageIs(&runcoptions.Options{}) {
		return opts, err
	}
	encoded, err := ofContainer()
	if err != nil {
		return options{}, fmt.Errorf("ask containerd for the container's runtime options: %w", err)
	}
	own, err := parseOptions(encoded)
	opts.configPath, opts.configBody = own.configPath, own.configBody
	return opts, err
}

// parseOptions decodes the options of a create request. It refuses what it does
// not understand, since that may have been meant to confine the container.
func parseOptions(encoded *anypb.Any) (options, error) {
	if encoded.GetTypeUrl() == "" {
		return options{}, nil
	}
	message, err := encoded.UnmarshalNew()
	if err != nil {
		return options{}, badOptions("cannot decode %s; set ConfigPath instead", encoded.GetTypeUrl())
	}
	switch o := message.(type) {
	case *runtimeoptions.Options:
		if o.ConfigPath == "" {
			return options{configBody: o.ConfigBody}, nil
		}
		if !filepath.IsAbs(o.ConfigPath) {
			return options{}, badOptions("ConfigPath %q must be absolute", o.ConfigPath)
		}
		return options{configPath: o.ConfigPath}, nil
	case *runcoptions.Options:
		if o.BinaryName != "" || o.ShimCgroup != "" {
			return options{}, badOptions("BinaryName and ShimCgroup are for runc's shim; remove them")
		}
		return options{
			root:          o.Root,
			systemdCgroup: o.SystemdCgroup,
			noPivotRoot:   o.NoPivotRoot,
			noNewKeyring:  o.NoNewKeyring,
			ioUID:         int(o.IoUid),
			ioGID:         int(o.IoGid),
		}, nil
	default:
		return options{}, badOptions("%s is for another runtime; set ConfigPath instead", encoded.GetTypeUrl())
	}
}

func badOptions(format string, args ...any) error {
	return fmt.Errorf("runtime options: %s: %w", fmt.Sprintf(format, args...), errdefs.ErrInvalidArgument)
}

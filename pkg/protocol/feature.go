package protocol

import (
	"encoding/json"
	"fmt"
	"slices"
)

// Feature is something that not every agent can do. A sandbox keeps its agent
// through an upgrade, and the oldest agents drop a field that they do not know,
// so a verb asks for the feature before it sends what depends on it.
type Feature string

// The features.
const (
	// FeatureMountsBelow is to show each mount below a bind as a file system of its own.
	FeatureMountsBelow Feature = "mounts-below-binds"
	// FeatureRootFlags is to obey CreateRequest.RootFlags.
	FeatureRootFlags Feature = "root-mount-flags"
	// FeatureRebinds is to obey CreateRequest.Rebinds.
	FeatureRebinds Feature = "binds-of-own-mounts"
	// FeatureBareNewlines is to obey Attachment.BareNewlines.
	FeatureBareNewlines Feature = "bare-newlines"
	// FeatureKeep is to serve [StreamKeep].
	FeatureKeep Feature = "keep"
	// FeatureRuns is to obey [Limits] and Confinement.CPUTime, and to send results.
	FeatureRuns Feature = "runs"
	// FeatureView is to show a container's processes and files to the host.
	FeatureView Feature = "guest-view"
	// FeatureSockets is to lead connections to the host's sockets.
	FeatureSockets Feature = "forwarded-sockets"
	// FeatureSidecars is to take further containers outside of a pod.
	FeatureSidecars Feature = "sidecars"
	// FeatureNarrowing says that the sandbox's egress list can be narrowed while it runs.
	FeatureNarrowing Feature = "narrowing-egress"
	// FeatureModules is to bind the kernel's modules into a container.
	FeatureModules Feature = "kernel-modules"
	// FeatureDisks is to obey CreateRequest.Disks.
	FeatureDisks Feature = "disks-in-volumes"
	// FeatureCheckpoint is to answer [Detach] and [Attach].
	FeatureCheckpoint Feature = "checkpoint"
)

// knownFeatures are those of this build's agent.
var knownFeatures = []Feature{
	FeatureMountsBelow, FeatureRootFlags, FeatureRebinds, FeatureBareNewlines, FeatureKeep, FeatureRuns,
	FeatureView, FeatureSockets, FeatureSidecars, FeatureNarrowing, FeatureModules, FeatureDisks, FeatureCheckpoint,
}

// maxFeatures bounds the list in a greeting.
const maxFeatures = 64

// Features is a set of features, and a list of their names in JSON. The zero
// value is empty, as it is for an agent whose greeting has no list.
type Features struct {
	// has has a bit for each of knownFeatures.
	has uint64
}

// AllFeatures returns the features of this build's agent.
func AllFeatures() Features { return Features{has: 1<<len(knownFeatures) - 1} }

// Has tells whether the feature is in the set.
func (f Features) Has(feature Feature) bool {
	i := slices.Index(knownFeatures, feature)
	return i >= 0 && f.has&(1<<i) != 0
}

// Require returns an [ErrUnsupported] that names the feature, if it is missing.
func (f Features) Require(feature Feature) error {
	if f.Has(feature) {
		return nil
	}
	return errLacks("the feature " + string(feature))
}

func errLacks(what string) error {
	return fmt.Errorf("%w and lacks %s; restart the container, or its pod", ErrUnsupported, what)
}

// MarshalJSON implements [json.Marshaler].
func (f Features) MarshalJSON() ([]byte, error) {
	return json.Marshal(slices.DeleteFunc(slices.Clone(knownFeatures), func(feature Feature) bool { return !f.Has(feature) }))
}

// UnmarshalJSON keeps only the names that this build knows, so that no text of
// the guest's reaches the saved state.
func (f *Features) UnmarshalJSON(data []byte) error {
	var names []Feature
	if err := json.Unmarshal(data, &names); err != nil {
		return err
	}
	if len(names) > maxFeatures {
		return fmt.Errorf("%d features are over the limit of %d", len(names), maxFeatures)
	}
	*f = Features{}
	for i, feature := range knownFeatures {
		if slices.Contains(names, feature) {
			f.has |= 1 << i
		}
	}
	return nil
}

package hostbundle

import (
	"cmp"
	"crypto/rand"
	"errors"
	"fmt"
	"os"
	"path/filepath"
	"slices"
	"strings"

	"github.com/opencontainers/runtime-spec/specs-go"

	"github.com/csbx/csbx/pkg/internal/checkpoint"
	"github.com/csbx/csbx/pkg/internal/egress"
	"github.com/csbx/csbx/pkg/protocol"
)

// egressAnnotation can also cut the profile's part of a list.
const egressAnnotation = "io.csbx.egress.allow"

// recipe is all that it takes to make a bundle again, and to run it as before.
type recipe struct {
	layout
	Profile string          `json:"profile"`
	Egress  []string        `json:"egress"`
	Limits  protocol.Limits `json:"limits,omitzero"`
}

func (r *recipe) enter(dataDir string) (*Bundle, error) {
	b := &Bundle{Dir: Dir(dataDir), ID: "do-" + strings.ToLower(rand.Text()[:10]), Profile: r.Profile, Egress: r.Egress, Limits: r.Limits}
	text, err := keyringOf(dataDir).seal(r)
	if err == nil {
		err = r.layout.enter(b.Dir)
	}
	if err != nil {
		return b, err
	}
	return b, os.WriteFile(filepath.Join(b.Dir, checkpoint.RecipeFile), text, 0o600)
}

// Fork is a [Command] that starts from a checkpoint of another. Its own is run by an exec, and
// without Args there is none. Its volumes give the saved ones other sources.
type Fork struct {
	Command
	// Profile is the caller's own choice, if it has made one.
	Profile string
	// Foreground says that the saved command gets the caller's stdio.
	Foreground bool
}

// EnterFork is [Enter] for the bundle that a checkpoint's clone needs.
func EnterFork(fork Fork, saved *checkpoint.Manifest, dataDir string) (*Bundle, error) {
	r, err := fork.recipe(saved, keyringOf(dataDir))
	if err != nil {
		return nil, err
	}
	return r.enter(dataDir)
}

// recipe returns the saved one with the fork's changes, none of which may widen it.
func (f Fork) recipe(saved *checkpoint.Manifest, keys keyring) (r recipe, err error) {
	if saved.Recipe == nil {
		return r, errors.New("the checkpoint is of a container that has a bundle, and not of `do`; use the subcommand restore")
	}
	own, err := f.layout()
	if err := cmp.Or(err, keys.open(saved.Recipe, &r), f.Limits.Within(r.Limits, "the saved command's")); err != nil {
		return r, err
	}
	if r.Terminal && !f.Foreground {
		return r, errors.New("the saved command has a terminal, so it can only resume in the foreground; for other forks, save a sandbox of `do --detach`")
	}
	if real, err := filepath.EvalSymlinks(r.Dir); r.Dir != "" && (err != nil || real != r.Dir) {
		return r, fmt.Errorf("the directory %s, which the saved sandbox has on %s, is gone; put it back, or make the checkpoint again", r.Dir, WorkDir)
	}
	// A restore does not run these, and refuses another profile.
	r.Args, r.Env, r.Profile = []string{"true"}, append(r.Env, own.Env...), cmp.Or(f.Profile, r.Profile)
	return r, cmp.Or(r.replaceVolumes(own.Volumes), r.narrowEgress(f.Egress, saved.Egress))
}

func (r *recipe) replaceVolumes(others []specs.Mount) error {
	for _, other := range others {
		i := slices.IndexFunc(r.Volumes, func(m specs.Mount) bool {
			return m.Destination == other.Destination && slices.Equal(m.Options, other.Options)
		})
		if i < 0 {
			return fmt.Errorf("the saved sandbox has no %s volume on %s, and a fork cannot add one; give it to the `do` that is saved, and another source here",
				other.Options[len(other.Options)-1], other.Destination)
		}
		r.Volumes[i] = other
	}
	for _, volume := range r.Volumes {
		real, err := filepath.EvalSymlinks(volume.Source)
		if err == nil && real != volume.Source {
			// A sandbox that could write above it may have made the link.
			err = fmt.Errorf("%s now leads to %s", volume.Source, protocol.Printable(real, 200))
		}
		if err != nil {
			return fmt.Errorf("the saved sandbox's volume on %s: %w; give it another source with -v", volume.Destination, err)
		}
	}
	return nil
}

// narrowEgress makes wanted the whole list, unless it is nil. An empty entry is none.
func (r *recipe) narrowEgress(wanted []string, saved *[]string) error {
	if wanted == nil {
		return nil
	}
	inForce, err := egress.Parse(*cmp.Or(saved, new([]string)))
	if err != nil {
		return err
	}
	narrowed, err := inForce.Narrow(slices.DeleteFunc(slices.Clone(wanted), func(entry string) bool { return entry == "" }))
	if err != nil {
		return err
	}
	r.Egress = append([]string{}, narrowed.Strings()...)
	r.annotations = map[string]string{egressAnnotation: strings.Join(r.Egress, ",")}
	return nil
}

// Process returns the fork's own, which is modelled on the clone's first one, and its limits.
func (f Fork) Process(first specs.Process, saved protocol.Limits) (_ *specs.Process, limits protocol.Limits, err error) {
	if first.Args, first.Terminal = f.Args, f.Terminal; f.Terminal {
		first.Env = append([]string{terminalType}, first.Env...)
	}
	if f.User != "" {
		first.User, err = parseUser(f.User)
	}
	return &first, protocol.Limits{
		CPUTime: cmp.Or(f.Limits.CPUTime, saved.CPUTime), WallClock: cmp.Or(f.Limits.WallClock, saved.WallClock),
		Memory: cmp.Or(f.Limits.Memory, saved.Memory), Output: cmp.Or(f.Limits.Output, saved.Output),
	}, err
}

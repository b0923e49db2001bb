package hostbundle

import (
	"cmp"
	"errors"
	"fmt"
	"os"
	"os/user"
	"path/filepath"
	"strconv"
	"strings"

	"github.com/opencontainers/runtime-spec/specs-go"

	"github.com/csbx/csbx/pkg/internal/profile"
	"github.com/csbx/csbx/pkg/internal/settings"
	"github.com/csbx/csbx/pkg/protocol"
)

// Command is a command to run on the host's toolchain and the current directory.
type Command struct {
	Args []string
	// Env holds NAME=VALUE, and Volumes HOST:GUEST[:ro].
	Env, Volumes []string
	// User is USER[:GROUP]. Empty is the user who called sudo, or root.
	User     string
	Terminal bool
	Limits   protocol.Limits
	// Egress is the caller's own list, or nil for the configuration's.
	Egress []string
}

// Bundle is one that [Enter] has made.
type Bundle struct {
	Dir string
	// ID is an unused container id.
	ID string
	// Profile is the profile that the bundle must be run under.
	Profile string
	// Withheld is the current directory, if it is too private to be shared.
	Withheld string
	// Egress and Limits are what it must be run with, and as in [Command].
	Egress []string
	Limits protocol.Limits
}

// Enter makes a command's bundle, which only the calling thread can see, and locks the
// goroutine to that thread.
func Enter(command Command, s *settings.Settings) (*Bundle, error) {
	c, err := command.layout()
	if err != nil {
		return nil, err
	}
	r := recipe{layout: c, Profile: cmp.Or(s.Profile, profile.Build), Egress: command.Egress, Limits: command.Limits}
	if profile.IsPath(r.Profile) {
		// A fork may be started elsewhere.
		if r.Profile, err = filepath.Abs(r.Profile); err != nil {
			return nil, err
		}
	}
	if r.Online, err = opensEgress(s.AllowEgress, r.Profile); err != nil {
		return nil, err
	}
	homes := []string{os.Getenv("HOME")}
	if account, err := user.LookupId(fmt.Sprint(InvokingUser().UID)); err == nil {
		homes = append(homes, account.HomeDir)
	}
	withheld := ""
	if isPrivate(r.Dir, homes...) {
		r.Dir, withheld = "", r.Dir
	}
	b, err := r.enter(s.DataDir)
	b.Withheld = withheld
	return b, err
}

// layout checks the command's flags, and resolves them in the current directory.
func (command Command) layout() (c layout, err error) {
	if os.Geteuid() != 0 {
		return c, errors.New("only root can start a VM's jail; use sudo")
	}
	cwd, err := os.Getwd()
	if err == nil {
		cwd, err = filepath.EvalSymlinks(cwd)
	}
	if err != nil {
		return c, fmt.Errorf("find the current directory: %w", err)
	}
	c = layout{Args: command.Args, Env: command.Env, Dir: cwd, User: InvokingUser(), Terminal: command.Terminal}
	if command.User != "" {
		if c.User, err = parseUser(command.User); err != nil {
			return c, err
		}
	}
	for _, variable := range c.Env {
		if strings.Index(variable, "=") < 1 {
			return c, fmt.Errorf("the variable %q has no value; write NAME=VALUE", variable)
		}
	}
	for _, text := range command.Volumes {
		volume, err := parseVolume(text, cwd)
		if err != nil {
			return c, err
		}
		if volume.Source, err = filepath.EvalSymlinks(volume.Source); err != nil {
			return c, fmt.Errorf("the volume %q: %w", text, err)
		}
		c.Volumes = append(c.Volumes, volume)
	}
	return c, nil
}

// EnterEmpty is [Enter] for a trial of the host: a bundle in dir that runs `true` as root.
func EnterEmpty(dir string) error { return (&layout{Args: []string{"true"}}).enter(dir) }

// opensEgress reports whether the operator's list or the profile's has an entry.
func opensEgress(allowed []string, profileName string) (bool, error) {
	if len(allowed) > 0 || !profile.IsPath(profileName) {
		return len(allowed) > 0, nil
	}
	chosen, err := profile.Load(profileName)
	return err == nil && len(chosen.Egress) > 0, err
}

// InvokingUser returns the user who called sudo, or root.
func InvokingUser() specs.User {
	uid, uidErr := strconv.ParseUint(os.Getenv("SUDO_UID"), 10, 32)
	gid, gidErr := strconv.ParseUint(os.Getenv("SUDO_GID"), 10, 32)
	if uidErr != nil || gidErr != nil {
		return specs.User{}
	}
	return specs.User{UID: uint32(uid), GID: uint32(gid)}
}

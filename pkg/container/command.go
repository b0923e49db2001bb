package container

import (
	"crypto/rand"
	"errors"
	"fmt"
	"os"
	"os/user"
	"path/filepath"
	"strconv"
	"strings"

	"github.com/opencontainers/runtime-spec/specs-go"

	"github.com/csbx/csbx/pkg/internal/adhoc"
	"github.com/csbx/csbx/pkg/internal/profile"
)

// Command is a command to run on the host's toolchain and the current folder.
type Command struct {
	Args []string
	// Env holds NAME=VALUE, and Volumes HOST:GUEST[:ro].
	Env, Volumes []string
	// User is USER[:GROUP]. Empty is the user who called sudo, or root.
	User     string
	Terminal bool
}

// CommandBundle is a bundle made by [Runtime.EnterCommandBundle].
type CommandBundle struct {
	Dir string
	// ID is an unused container id.
	ID string
	// Profile is the profile that the bundle must be run under.
	Profile string
	// Withheld is the current folder, if it is too private to be shared.
	Withheld string
}

// EnterCommandBundle makes a bundle that only the calling thread can see, and
// locks the goroutine to that thread. The caller goes on to exec the runtime,
// with [Options.HostEgress] if the command is to reach what its list allows.
func (r *Runtime) EnterCommandBundle(command Command) (*CommandBundle, error) {
	if os.Geteuid() != 0 {
		return nil, errors.New("only root can start a VM's jail; use sudo")
	}
	s, err := r.options.Settings()
	if err != nil {
		return nil, err
	}
	cwd, err := os.Getwd()
	if err == nil {
		cwd, err = filepath.EvalSymlinks(cwd)
	}
	if err != nil {
		return nil, fmt.Errorf("find the current folder: %w", err)
	}
	c := adhoc.Command{Args: command.Args, Env: command.Env, Folder: cwd, User: invokingUser(), Terminal: command.Terminal}
	if command.User != "" {
		if c.User, err = adhoc.ParseUser(command.User); err != nil {
			return nil, err
		}
	}
	for _, variable := range c.Env {
		if strings.Index(variable, "=") < 1 {
			return nil, fmt.Errorf("the variable %q has no value; write NAME=VALUE", variable)
		}
	}
	for _, text := range command.Volumes {
		volume, err := adhoc.ParseVolume(text, cwd)
		if err != nil {
			return nil, err
		}
		if _, err := os.Stat(volume.Source); err != nil {
			return nil, fmt.Errorf("the volume %q: %w", text, err)
		}
		c.Volumes = append(c.Volumes, volume)
	}
	b := &CommandBundle{Dir: adhoc.BundleDir(s.DataDir), ID: "do-" + strings.ToLower(rand.Text()[:10]), Profile: s.Profile}
	if b.Profile == "" {
		b.Profile = profile.Build
	}
	if c.Online, err = opensEgress(s.AllowEgress, b.Profile); err != nil {
		return nil, err
	}
	homes := []string{os.Getenv("HOME")}
	if account, err := user.LookupId(fmt.Sprint(invokingUser().UID)); err == nil {
		homes = append(homes, account.HomeDir)
	}
	if adhoc.IsPrivate(cwd, homes...) {
		c.Folder, b.Withheld = "", cwd
	}
	return b, c.Enter(b.Dir)
}

// opensEgress reports whether the operator's list or the profile's has an entry.
func opensEgress(allowed []string, profileName string) (bool, error) {
	if len(allowed) > 0 || !profile.IsPath(profileName) {
		return len(allowed) > 0, nil
	}
	chosen, err := profile.Load(profileName)
	return err == nil && len(chosen.Egress) > 0, err
}

// invokingUser returns the user who called sudo, or root.
func invokingUser() specs.User {
	uid, uidErr := strconv.ParseUint(os.Getenv("SUDO_UID"), 10, 32)
	gid, gidErr := strconv.ParseUint(os.Getenv("SUDO_GID"), 10, 32)
	if uidErr != nil || gidErr != nil {
		return specs.User{}
	}
	return specs.User{UID: uint32(uid), GID: uint32(gid)}
}

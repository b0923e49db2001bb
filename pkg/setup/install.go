// Package setup prepares a host for csbx, and tells whether it is ready.
package setup

import (
	"context"
	"errors"
	"fmt"
	"io"
	"os"
	"path/filepath"
	"slices"

	"github.com/csbx/csbx/pkg/internal/configedit"
	"github.com/csbx/csbx/pkg/internal/engine"
	"github.com/csbx/csbx/pkg/internal/settings"
	"github.com/csbx/csbx/pkg/internal/vmm/firecracker/release"
)

// InstallOptions say what [Install] does.
type InstallOptions struct {
	// DryRun prints the changes instead of making them.
	DryRun bool
	// Undo takes out what an earlier Install put in.
	Undo bool
	// Default makes csbx each engine's default runtime, BuildKit's steps included.
	Default bool
	// VMM, if set, is written to csbx's configuration file.
	VMM string
	// FirecrackerURL is a mirror of the official release. The hash stays pinned.
	FirecrackerURL string
	// FirecrackerVersion and FirecrackerSHA256 pin another release. It takes the
	// place of an older Firecracker, even of one that works.
	FirecrackerVersion, FirecrackerSHA256 string
	// Node is set in the pods of deploy/, which install csbx on their node.
	Node *NodeOptions
	// Confirm is asked before a download. Nil declines.
	Confirm func(question string) bool
	// Output takes an account of what is done.
	Output io.Writer
}

// Install registers csbx's runtime names with the host's engines, and offers
// to download Firecracker. It restarts nothing. A fault in one engine's
// configuration leaves that as it is, and does not hold up the others.
// [NodeOptions] says what it does on a Kubernetes node.
func Install(ctx context.Context, options InstallOptions) error {
	if !options.DryRun && os.Geteuid() != 0 {
		return errors.New("only root can change the engines' configuration; use sudo, or --dry-run")
	}
	self, err := os.Executable()
	if err != nil {
		return err
	}
	i := installer{InstallOptions: options, host: engine.LocalHost(filepath.Dir(self))}
	if i.release, err = release.Choose(options.FirecrackerVersion, options.FirecrackerSHA256); err != nil {
		return err
	}
	if options.FirecrackerURL != "" {
		i.release.URL = options.FirecrackerURL
	}
	switch {
	case options.Node != nil:
		return i.runOnNode(ctx)
	case isNodeBuild(self):
		return errors.New("a cluster's installer has put this csbx here; set the node's label " + wantLabel + " instead")
	}
	return i.run(ctx)
}

type installer struct {
	InstallOptions
	host    engine.Host
	release release.Release
}

func (i *installer) say(topic, format string, args ...any) {
	fmt.Fprintf(i.Output, "%s: %s\n", topic, fmt.Sprintf(format, args...))
}

func (i *installer) run(ctx context.Context) error {
	if i.Undo && i.VMM != "" {
		return errors.New("--undo takes no --vmm")
	}
	if i.Undo && i.Default {
		return errors.New("--undo takes no --default; it takes that out too")
	}
	var faults []error
	var profile string
	if i.Undo {
		faults = append(faults, i.setBlock(""))
	} else {
		s, err := i.chooseVMM()
		if err != nil {
			return err
		}
		profile = s.Profile
		faults = append(faults, i.provideVMM(ctx, s))
	}
	engines := i.host.Find()
	if len(engines) == 0 {
		i.say("engines", "there is no dockerd, containerd or podman; `csbx-runtime do` needs none")
	}
	var reloads []string
	for _, e := range engines {
		reload, err := i.configure(e, profile)
		if err != nil {
			faults = append(faults, fmt.Errorf("%s: %w", e.Name(), err))
		} else if reload != "" {
			reloads = append(reloads, reload)
		}
	}
	if len(reloads) > 0 && !i.DryRun {
		fmt.Fprintln(i.Output, "\nNo daemon was restarted. To take up the changes, run as root:")
		for _, command := range reloads {
			fmt.Fprintln(i.Output, "  "+command)
		}
	}
	return errors.Join(faults...)
}

// configure returns the command that the engine then needs, if any. profile is
// the one that csbx's own configuration gives to every container.
func (i *installer) configure(e engine.Engine, profile string) (reload string, err error) {
	undo, err := e.Unregister()
	plan := undo
	if !i.Undo {
		plan, err = e.Register(i.Default)
	}
	if err != nil {
		return "", fmt.Errorf("%w (the file is untouched)", err)
	}
	for _, note := range plan.Notes {
		i.say(e.Name(), "%s", note)
	}
	if plan.RunsBuilds && profile != "" {
		i.say(e.Name(), "the profile %s in %s holds for build steps too, and discards what they write; choose it with a runtime name instead", profile, settings.DefaultFile)
	}
	for _, change := range plan.Changes {
		// A file that undoing would remove is all csbx's. With a backup it would stay.
		change.Generated = change.Generated || slices.ContainsFunc(undo.Changes, func(c configedit.Change) bool { return c.Path == change.Path && c.New == nil })
		if err := i.apply(e.Name(), change); err != nil {
			return "", err
		}
	}
	if len(plan.Changes) == 0 {
		i.say(e.Name(), "nothing to change")
	}
	if !i.Undo && !i.DryRun {
		i.say(e.Name(), "%s", plan.Summary)
	}
	return plan.Reload, nil
}

func (i *installer) apply(topic string, change configedit.Change) error {
	verb := "change"
	if change.Old == nil {
		verb = "create"
	} else if change.New == nil {
		verb = "remove"
	}
	if i.DryRun {
		i.say(topic, "would %s %s", verb, change.Path)
		change.WriteDiff(i.Output)
		return nil
	}
	backup := ""
	if !i.Undo && change.Old != nil && !change.Generated {
		if err := change.Backup(); err != nil {
			return err
		}
		backup = "; the old one is " + change.BackupPath()
	}
	if err := change.Apply(); err != nil {
		return err
	}
	i.say(topic, "%sd %s%s", verb, change.Path, backup)
	return nil
}

func (i *installer) settingsFile() string { return filepath.Join(i.host.Root, settings.DefaultFile) }

func (i *installer) setBlock(lines string) error {
	change, err := configedit.SetBlock(i.settingsFile(), lines)
	if err != nil || !change.Needed() {
		return err
	}
	return i.apply("csbx", change)
}

// chooseVMM returns the settings as an engine's runtime will see them, which is
// without the caller's environment.
func (i *installer) chooseVMM() (*settings.Settings, error) {
	current, err := configedit.Read(i.settingsFile())
	flags := settings.Flags{File: current.Path, VMM: settings.VMM(i.VMM)}
	if err == nil && current.Old == nil {
		flags.File = os.DevNull
	}
	s, loadErr := settings.Load(flags, func(string) string { return "" })
	if loadErr != nil || i.VMM == "" {
		return s, loadErr
	}
	if err != nil {
		return nil, err
	}
	file, err := configedit.ParseTOML(current.Path, current.Old)
	switch {
	case err != nil:
		return nil, err
	case !file.Has("vmm"):
		return s, i.setBlock(fmt.Sprintf("vmm = %q\n", s.VMM))
	case file.String("vmm") != i.VMM:
		return nil, fmt.Errorf("%s: you have set vmm to %q here; change that line, or leave out --vmm", file.Place("vmm"), file.String("vmm"))
	}
	return s, nil
}

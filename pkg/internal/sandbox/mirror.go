package sandbox

import (
	"context"
	"errors"

	"golang.org/x/sys/unix"

	"github.com/csbx/csbx/pkg/internal/fileserver"
	"github.com/csbx/csbx/pkg/internal/mirror"
)

// A container can do without its mirror: the stand-in's root stays empty, and a copy fails.

func (p *Pending) prepareMirror() {
	if !p.placement.Plan.Mirrors {
		return
	}
	var err error
	if p.mirror, err = mirror.New(p.placement.Plan.Mirror()); err != nil {
		p.giveUpMirror(err)
	}
}

// mirrorRoot and mirrorBind keep from the mirror what the guest did not get whole.
func (p *Pending) mirrorRoot(root fileserver.Shared) {
	if p.mirror != nil && len(root.Hidden) > 0 {
		p.giveUpMirror(errors.New("a mount below its root is hidden from the guest"))
	}
}

func (p *Pending) mirrorBind(index int, bind fileserver.Shared) {
	if p.mirror != nil && (len(bind.Hidden) > 0 || bind.Type != unix.S_IFDIR && bind.Type != unix.S_IFREG) {
		p.mirror.Withhold(index)
	}
}

// showMirror follows once the guest has made its mount points.
func (p *Pending) showMirror(ctx context.Context) error {
	if p.mirror == nil {
		return nil
	}
	// The guest's answer is no proof. A monitor has given its own, in awaitGuest.
	if !p.isFirst() {
		if err := p.joiner.AwaitConfined(ctx); err != nil {
			return err
		}
	}
	err := p.mirror.Show(p.process.PID())
	if err != nil && !errors.Is(err, mirror.ErrHalfShown) {
		p.giveUpMirror(err)
		return nil
	}
	p.log.Debug("phase: files mirrored")
	return err
}

func (p *Pending) giveUpMirror(reason error) {
	p.Note("podman cp and nerdctl cp will fail while the container runs: " + reason.Error())
	p.closeMirror()
}

func (p *Pending) closeMirror() {
	if p.mirror != nil {
		p.mirror.Close()
		p.mirror = nil
	}
}

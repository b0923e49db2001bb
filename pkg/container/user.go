package container

import (
	"bytes"
	"cmp"
	"context"
	"errors"
	"fmt"
	"os"
	"slices"
	"strings"

	"github.com/moby/sys/user"
	"github.com/opencontainers/runtime-spec/specs-go"

	"github.com/csbx/csbx/pkg/protocol"
)

const (
	passwdFile, groupFile = "/etc/passwd", "/etc/group"
	// maxAccountsSize bounds each of those files, which the workload may have written.
	maxAccountsSize = 4 << 20
)

// LookUpUser resolves USER[:GROUP] as `docker exec --user` does, by the container's own
// files as they are now. In a sandbox of `do` the host's names come first, as they did
// for its command.
func (c *Container) LookUpUser(ctx context.Context, name string) (specs.User, error) {
	if slices.Contains(strings.Split(name, ":"), "") || strings.Count(name, ":") > 1 {
		return specs.User{}, fmt.Errorf("the user %.64q is malformed; write USER or USER:GROUP", name)
	}
	if err := c.requireGuest(); err != nil {
		return specs.User{}, err
	}
	if c.isOfDo() {
		if found, err := lookUpUser(name, os.ReadFile); err == nil {
			found.AdditionalGids = nil
			return found, nil
		}
	}
	return lookUpUser(name, func(path string) ([]byte, error) { return c.member.ReadFile(ctx, path, maxAccountsSize) })
}

func lookUpUser(name string, read func(path string) ([]byte, error)) (specs.User, error) {
	// A file that cannot be read has no names, which matters only if one is missed.
	passwd, passwdErr := read(passwdFile)
	group, groupErr := read(groupFile)
	found, err := user.GetExecUser(name, nil, bytes.NewReader(passwd), bytes.NewReader(group))
	if err != nil {
		reason := protocol.Printable(err.Error(), protocol.MaxWarningLength)
		if unread := cmp.Or(passwdErr, groupErr); unread != nil {
			return specs.User{}, fmt.Errorf("%s (%w)", reason, unread)
		}
		return specs.User{}, errors.New(reason)
	}
	account := specs.User{UID: uint32(found.Uid), GID: uint32(found.Gid)}
	for _, gid := range found.Sgids {
		account.AdditionalGids = append(account.AdditionalGids, uint32(gid))
	}
	return account, nil
}

package hostbundle

import (
	"fmt"
	"math"
	"os/user"
	"strconv"
	"strings"

	"github.com/opencontainers/runtime-spec/specs-go"
)

// parseUser reads USER[:GROUP], each a number or a name on the host. With no
// group it is the account's own, or the number of a user who has no account.
func parseUser(text string) (specs.User, error) {
	uid, gid, hasGroup := strings.Cut(text, ":")
	account, err := user.Lookup(uid)
	if _, isNumber := parseID(uid); isNumber {
		if account, err = user.LookupId(uid); err != nil {
			account, err = &user.User{Uid: uid, Gid: uid}, nil
		}
	}
	if err == nil {
		uid = account.Uid
		if _, isNumber := parseID(gid); !hasGroup {
			gid = account.Gid
		} else if group, err := user.LookupGroup(gid); !isNumber && err == nil {
			gid = group.Gid
		}
	}
	userID, userOK := parseID(uid)
	groupID, groupOK := parseID(gid)
	if !userOK || !groupOK {
		return specs.User{}, fmt.Errorf("the user %q is not known; write USER or USER:GROUP, with numbers or the host's names", text)
	}
	return specs.User{UID: userID, GID: groupID}, nil
}

// parseID has libcontainer's bound.
func parseID(text string) (uint32, bool) {
	id, err := strconv.ParseUint(text, 10, 32)
	return uint32(id), err == nil && id <= math.MaxInt32
}

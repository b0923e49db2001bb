package container

import (
	"fmt"
	"strings"
	"testing"
)

func TestUsersAreLookedUpAsDockerDoes(t *testing.T) {
	files := map[string]string{passwdFile: "root:x:0:0::/:\nal:x:1000:100::/:\n", groupFile: "users:x:100:\nstaff:x:50:al\n"}
	for name, want := range map[string]string{
		"al": "1000:100 [50]", "al:staff": "1000:50 []", "7:staff": "7:50 []", "al:9": "1000:9 []",
		"bo": "unable to find user bo", "al:none": "unable to find group none", "-1": "must be in range",
	} {
		found, err := lookUpUser(name, func(path string) ([]byte, error) { return []byte(files[path]), nil })
		got := fmt.Sprintf("%d:%d %v", found.UID, found.GID, found.AdditionalGids)
		if err != nil {
			got = err.Error()
		}
		if !strings.Contains(got, want) {
			t.Errorf("%s: got %s, want %s", name, got, want)
		}
	}
}

package hostbundle

import (
	"crypto/hmac"
	"crypto/rand"
	"crypto/sha256"
	"encoding/json"
	"errors"
	"fmt"
	"os"
	"path/filepath"
	"slices"
)

// sealed is a recipe as it is stored. A recipe says what to share of the host, and a
// sandbox that writes to a volume as root could leave a checkpoint with one of its own.
type sealed struct {
	Recipe json.RawMessage `json:"recipe"`
	MAC    []byte          `json:"mac"`
}

// keyring is a directory of keys, any of which makes a recipe good. So those of two hosts
// can be merged, and two first uses at once need no lock.
type keyring string

func keyringOf(dataDir string) keyring { return keyring(filepath.Join(dataDir, "fork-keys")) }

func (k keyring) keys() (keys [][]byte) {
	entries, _ := os.ReadDir(string(k)) // A missing directory has none.
	for _, entry := range entries {
		// One that is still being written is too short.
		if key, _ := os.ReadFile(filepath.Join(string(k), entry.Name())); len(key) == sha256.Size {
			keys = append(keys, key)
		}
	}
	return keys
}

func (k keyring) signingKey() ([]byte, error) {
	if keys := k.keys(); len(keys) > 0 {
		return keys[0], nil
	}
	if err := os.MkdirAll(string(k), 0o700); err != nil {
		return nil, err
	}
	file, err := os.CreateTemp(string(k), "")
	if err != nil {
		return nil, err
	}
	key := make([]byte, sha256.Size)
	_, _ = rand.Read(key) // It cannot fail.
	_, err = file.Write(key)
	return key, errors.Join(err, file.Sync(), file.Close())
}

func macOf(key, text []byte) []byte {
	mac := hmac.New(sha256.New, key)
	mac.Write(text)
	return mac.Sum(nil)
}

func (k keyring) seal(r *recipe) ([]byte, error) {
	key, err := k.signingKey()
	if err != nil {
		return nil, fmt.Errorf("make a key for forks: %w", err)
	}
	text, _ := json.Marshal(r) // It has only plain data.
	return json.Marshal(sealed{text, macOf(key, text)})
}

func (k keyring) open(stored []byte, into *recipe) error {
	var s sealed
	if json.Unmarshal(stored, &s) != nil || !slices.ContainsFunc(k.keys(), func(key []byte) bool { return hmac.Equal(s.MAC, macOf(key, s.Recipe)) }) {
		return fmt.Errorf("the checkpoint names host paths to share, and was not made here; if you trust the host that made it, copy that one's keys to %s", k)
	}
	return json.Unmarshal(s.Recipe, into)
}

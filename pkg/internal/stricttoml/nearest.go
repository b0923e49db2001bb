package stricttoml

import "strings"

// maxWord bounds the work spent on a word that is plainly no typing mistake.
const maxWord = 128

// Nearest returns the first of the valid words that takes the fewest edits to
// reach from word, whatever its case, or "" if there are none.
func Nearest(word string, valid []string) string {
	word = strings.ToLower(word[:min(len(word), maxWord)])
	nearest, least := "", -1
	for _, candidate := range valid {
		if d := distance(word, strings.ToLower(candidate)); least < 0 || d < least {
			nearest, least = candidate, d
		}
	}
	return nearest
}

// distance counts the insertions, deletions, substitutions and swaps of
// neighbours that turn a into b.
func distance(a, b string) int {
	d := make([][]int, len(a)+1)
	for i := range d {
		d[i] = make([]int, len(b)+1)
		for j := range d[i] {
			switch {
			case i == 0 || j == 0:
				d[i][j] = i + j
			case a[i-1] == b[j-1]:
				d[i][j] = d[i-1][j-1]
			default:
				d[i][j] = 1 + min(d[i-1][j], d[i][j-1], d[i-1][j-1])
				if i > 1 && j > 1 && a[i-1] == b[j-2] && a[i-2] == b[j-1] {
					d[i][j] = min(d[i][j], 1+d[i-2][j-2])
				}
			}
		}
	}
	return d[len(a)][len(b)]
}

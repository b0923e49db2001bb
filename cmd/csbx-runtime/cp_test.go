package main

import (
	"fmt"
	"strings"
	"testing"
)

func TestTheOperandsOfCp(t *testing.T) {
	for operands, want := range map[[2]string]string{
		{"job:/a:b", "out"}:  "{job /a:b out false} <nil>",
		{"./a:b", "job:rel"}: "{job ./a:b rel true} <nil>",
		{"job:-", "/x:y"}:    "{job - /x:y false} <nil>",
		{"a", "b"}:           "exactly one",
		{"a:/x", "b:/y"}:     "exactly one",
		{"job:", "out"}:      "empty",
		{"job:/a", ""}:       "empty",
		{"job:/a", "-"}:      "tar stream",
		{"-", "job:/a"}:      "tar stream",
	} {
		if got := fmt.Sprint(parseCopy(operands[0], operands[1])); !strings.Contains(got, want) {
			t.Errorf("%q: got %s, want %s", operands, got, want)
		}
	}
}

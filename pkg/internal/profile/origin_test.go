package profile

import "testing"

func TestFilesOfOneNameAreToldApart(t *testing.T) {
	strict, strictErr := parse("/a/c-build", []byte("extends = 'c-run'"))
	lax, laxErr := parse("/b/c-build", []byte("extends = 'c-debug'"))
	build, err := builtin(Build)
	if strictErr != nil || laxErr != nil || err != nil {
		t.Fatal(strictErr, laxErr, err)
	}
	if lax.Origin.Within(strict.Origin) || lax.Origin.Within(build.Origin) || build.Origin.Within(build.within(strict).Origin) {
		t.Errorf("a wider profile passes for a narrower: %v, %v, %v", strict.Origin, lax.Origin, build.Origin)
	}
	if !lax.Origin.Within(lax.Origin) || !build.within(lax).Origin.Within(lax.Origin) {
		t.Errorf("%v is not within itself", lax.Origin)
	}
}

// Command containerd-shim-csbx-v2 serves containerd's runtime type io.containerd.csbx.v2.
package main

import "github.com/csbx/csbx/pkg/shim"

func main() {
	shim.Main()
}

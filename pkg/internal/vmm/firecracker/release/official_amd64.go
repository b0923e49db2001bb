package release

// Official is the release that csbx installs.
var Official = Release{
	Tag: "v1.16.1", Architecture: "x86_64",
	URL:    "https://github.com/firecracker-microvm/firecracker/releases/download/v1.16.1/firecracker-v1.16.1-x86_64.tgz",
	SHA256: "382a02a869e4d6d5cb14c40577f9545e8458021ea8b0b2d3fc10ec14d9c242e6",
}

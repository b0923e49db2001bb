package release

// Official is the release that csbx installs, unless it is told another.
var Official = published("v1.16.1", "x86_64", "382a02a869e4d6d5cb14c40577f9545e8458021ea8b0b2d3fc10ec14d9c242e6")

// Package kubernetes tests pods: through containerd's CRI, as a kubelet makes
// them, and through the plain command line.
package kubernetes

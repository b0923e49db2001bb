package oci

// MountSources returns the source of each of the container's mounts.
func (c *Container) MountSources() (sources []string) {
	for _, mount := range c.inner.Config().Mounts {
		sources = append(sources, mount.Source)
	}
	return sources
}

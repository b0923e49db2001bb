# Functions for the scripts that take something from Debian's archive. They go
# through the machine's own apt sources.

as_root=$(realpath "$(dirname "${BASH_SOURCE[0]}")")/as-root

debian_release() {
	(. /etc/os-release && echo "$VERSION_CODENAME")
}

# with_fresh_lists COMMAND... runs COMMAND, and if that fails, again after
# updating the package lists, which may be missing or name withdrawn versions.
with_fresh_lists() {
	"$@" 2>/dev/null && return
	echo "==> Updating the package lists" >&2
	# An unreachable third-party source does not matter here.
	"$as_root" apt-get -q update >&2 || true
	"$@"
}

# apt_download PACKAGE... saves the packages in the working directory.
apt_download() {
	apt-get -q -o APT::Sandbox::User="$(id -un)" download "$@"
}

listed_mirror() {
	apt-get indextargets --format '$(REPO_URI)' 'Label: Debian' | sed -n 1p | grep . ||
		{ echo "no Debian archive among apt's sources: add one" >&2 && false; }
}

debian_mirror() {
	with_fresh_lists listed_mirror
}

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

# private_apt TYPE SUITE ARGUMENT... runs apt-get on one suite's lists of TYPE,
# deb or deb-src. They go in the working directory, so the machine's apt settings
# stay as they are.
private_apt() {
	local mirror
	mirror=$(debian_mirror)
	mkdir -p lists/partial none
	echo "$1 [signed-by=/usr/share/keyrings/debian-archive-keyring.gpg] $mirror $2 main" >sources.list
	apt-get -qq -o Dir::Etc::SourceList="$PWD/sources.list" -o Dir::Etc::SourceParts="$PWD/none" \
		-o Dir::State::Lists="$PWD/lists" -o Dir::State::status=/dev/null -o Dir::Cache="$PWD/none" \
		-o Acquire::Languages=none -o Acquire::IndexTargets::deb::DEP-11::DefaultEnabled=false \
		-o APT::Sandbox::User="$(id -un)" -o Acquire::Retries=3 "${@:3}"
}

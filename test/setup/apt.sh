# Functions for the scripts that take something from Debian's archive, also on Ubuntu.
# They keep their lists and keys in the working directory, so the machine's apt stays as it is.
#
# DEBIAN_MIRROR has the URLs to use in place of the usual ones, and DEBIAN_KEYRING their keys.

setup=$(realpath "$(dirname "${BASH_SOURCE[0]}")")
as_root=$setup/as-root

# debian_release prints this machine's, if it runs Debian.
debian_release() {
	(. /etc/os-release && [ "$ID" = debian ] && echo "${VERSION_CODENAME-}") || true
}

listed_mirrors() {
	apt-get indextargets --format '$(REPO_URI)' 'Origin: Debian' | awk '!seen[$0]++' | grep .
}

own_mirrors() {
	if [ -n "${DEBIAN_MIRROR-}" ]; then
		echo "$DEBIAN_MIRROR"
	elif ! listed_mirrors && [ -n "$(debian_release)" ]; then
		# An image for containers has no lists.
		"$as_root" apt-get -q update >&2
		listed_mirrors
	fi
}

# default_mirrors prints those that mmdebstrap takes when it is given none.
default_mirrors() {
	[ -z "${DEBIAN_MIRROR-}" ] || return 0
	"$setup/packages" mmdebstrap >&2
	local mode=chrootless
	[ "$EUID" != 0 ] || mode=root
	mmdebstrap --quiet --mode=$mode --variant=extract --skip=update --setup-hook='cat "$1/etc/apt/sources.list"' stable /dev/null 2>&1 |
		grep '^deb ' | grep -o '[a-z]*://[^ ]*' | awk '!seen[$0]++'
}

# private_apt PROGRAM ARGUMENT... runs apt-get or apt-cache on the suites that add_suite has added.
private_apt() {
	mkdir -p lists/partial none
	cat >apt.conf <<-END
		Dir::Etc { SourceList "$PWD/sources.list"; SourceParts "$PWD/none"; Preferences "/dev/null"; PreferencesParts "$PWD/none"; };
		Dir::State { Lists "$PWD/lists"; status "/dev/null"; };
		Dir::Cache "$PWD/none" { pkgcache "$PWD/packages.bin"; srcpkgcache ""; };
		APT { Sandbox::User "$(id -un)"; Default-Release ""; Get::List-Cleanup "false"; };
		#clear APT::Update;
	END
	LC_ALL=C "$1" -qq -c "$PWD/apt.conf" -o Acquire::Retries=3 "${@:2}"
}

# try_suite TYPE MIRROR SUITE [APT OPTION...] leaves apt's complaints in update.log.
try_suite() {
	local target=Packages
	[ "$1" = deb ] || target=Sources
	[ -e keys.gpg ] || cat "${DEBIAN_KEYRING:-/usr/share/keyrings/debian-archive-keyring.gpg}" >keys.gpg
	echo "$1 [signed-by=$PWD/keys.gpg arch=amd64 target=$target] $2 $3 main" >trial.list
	private_apt apt-get -o Dir::Etc::SourceList="$PWD/trial.list" -o Dir::Cache::pkgcache= "${@:4}" update --error-on=any >update.log 2>&1 &&
		cat trial.list >>sources.list
}

# renew_keys MIRROR follows Debian's chain of trust: each release has the keys of the next.
renew_keys() {
	local suite
	echo "==> Getting Debian's newer keys, from the releases that the known ones have signed" >&2
	for suite in oldoldstable oldstable stable; do
		(
			mkdir -p "keys/$suite" && cd "keys/$suite" && cp ../../keys.gpg . &&
				try_suite deb "$1" $suite && private_apt apt-get download debian-archive-keyring &&
				dpkg-deb --extract ./*.deb . && cat usr/share/keyrings/debian-archive-keyring.gpg >>../../keys.gpg
		) || true
	done
	rm -rf keys
}

# add_suite TYPE SUITE [APT OPTION...] gets a suite's list of TYPE, deb or deb-src, from the
# first mirror that has it, and leaves that in $mirror.
add_suite() {
	local mirrors complaints=
	for mirrors in own_mirrors default_mirrors; do
		for mirror in $($mirrors); do
			try_suite "$1" "$mirror" "${@:2}" && return
			if grep -q 'is not signed' update.log; then
				renew_keys "$mirror"
				try_suite "$1" "$mirror" "${@:2}" && return
			fi
			complaints+=$(<update.log)$'\n'
		done
	done
	echo "${complaints}no mirror has Debian's $2; DEBIAN_MIRROR can name one, or the archive of old releases" >&2
	return 1
}

# add_release RELEASE [APT OPTION...] adds its packages, and its security updates if it has any.
add_release() {
	add_suite deb "$@" || return
	add_suite deb "$1-security" "${@:2}" 2>/dev/null || echo "==> Found no security updates for Debian's $1" >&2
}

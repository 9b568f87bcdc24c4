#!/usr/bin/env bash
# need.sh PROGRAM [PACKAGE]: makes sure that a development tool is on make's PATH. The system's
# packages are changed only in CI; elsewhere the tool goes into $CACHE.
set -euo pipefail

program=$1
package=${2:-$1}
tools=${CACHE:-.cache}/tools

with_apt() {
    [[ -n ${CI:-} && $EUID == 0 ]] && command -v apt-get >/dev/null || return 1
    echo "Installing $package with apt-get" >&2
    apt-get update -qq &&
        DEBIAN_FRONTEND=noninteractive apt-get install -qq --no-install-recommends "$package" >/dev/null
}

with_micromamba() {
    command -v micromamba >/dev/null || return 1
    echo "Downloading $package from conda-forge into $tools" >&2
    micromamba create --yes --quiet --prefix "$tools/$package" --channel conda-forge "$package" >&2 &&
        link "$package/bin"
}

# For a program that conda-forge's package leaves out. Nothing is installed on the system.
with_unpacked_deb() {
    command -v apt-get >/dev/null || return 1
    echo "Downloading Debian's $program into $tools" >&2
    mkdir -p "$tools/deb/lists/partial" "$tools/deb/cache"
    (
        cd "$tools/deb"
        apt=(apt-get -qq -o "Dir::State::Lists=$PWD/lists" -o "Dir::Cache=$PWD/cache")
        "${apt[@]}" update && { "${apt[@]}" download "$program" || "${apt[@]}" download "$package"; } &&
            dpkg-deb --extract ./*.deb . && rm ./*.deb
    ) >&2 && link deb/usr/bin
}

# link FOLDER: fails if the program is not in that folder of $tools.
link() {
    [[ -x $tools/$1/$program ]] && mkdir -p "$tools/bin" && ln -sf "../$1/$program" "$tools/bin/$program"
}

if ! { command -v "$program" >/dev/null || with_apt || with_micromamba || with_unpacked_deb; }; then
    echo "error: this needs $program. Install the package $package with apt, Homebrew or conda." >&2
    exit 1
fi

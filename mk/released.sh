#!/usr/bin/env bash
# The steps of mk/released.mk.
set -euo pipefail

target=wasm32-unknown-unknown

# unpack COMMIT FOLDER: writes the commit's files into a new folder.
unpack() {
    local commit=$1 folder=$2
    if ! git cat-file -e "$commit^{commit}" 2>/dev/null; then
        echo "error: this needs the last release, commit $commit, from git's history." >&2
        if [[ $(git rev-parse --is-shallow-repository 2>/dev/null) == true ]]; then
            echo "This clone is shallow. Run \`git fetch --unshallow\`, or give actions/checkout \`fetch-depth: 0\`." >&2
        else
            echo "This folder does not have that history. Run it in a git clone of the project." >&2
        fi
        exit 1
    fi
    new_draft "$folder"
    git archive --prefix=tree/ "$commit" | tar -xf - -C "$draft"
    mv "$draft/tree" "$folder"
}

# module TREE TARGET_DIR OUT: builds the tree's module as its own `make wasm` would.
module() {
    local tree=$1 built=$2 out=$3 profile
    new_draft "$out"
    # Cargo takes the release's crates for today's, so they cannot share a target folder. This one
    # starts as a copy, which has the dependencies compiled, and then forgets our own crates.
    for profile in filter "$target/filter"; do
        if [[ -d $built/$profile ]]; then
            mkdir -p "$draft/$profile"
            cp -Rp "$built/$profile/." "$draft/$profile"
            rm -rf "$draft/$profile"/.fingerprint/tokenclock-*
        fi
    done
    CARGO_TARGET_DIR=$draft CARGO_BUILD_BUILD_DIR=$draft RUSTFLAGS="-C target-feature=+simd128" \
        mk/wasm-cargo.sh build --locked --manifest-path "$tree/Cargo.toml" \
        -p tokenclock-wasm --target $target --profile filter
    mv "$draft/$target/filter/tokenclock_wasm.wasm" "$out"
}

# workspace TREE FOLDER: lays out today's workspace, as links, with the tree's tests in place of its own.
workspace() {
    local tree=$1 folder=$2 crate test name parent entry
    rm -rf "$folder"
    for crate in filter/core testbed; do
        mkdir -p "$folder/$crate"
        cp -Rp "$tree/$crate/tests" "$crate/Cargo.toml" "$folder/$crate"
        # Under their own names they would share cargo's records with today's tests, and pass unread.
        for test in "$tree/$crate"/tests/*; do
            name=$(basename "$test" .rs)
            if [[ -d $test ]]; then test=$test/main.rs; fi
            add_test "$folder/$crate" "$name" "${test#"$tree/$crate/"}"
        done
    done
    add_test "$folder/testbed" paths ../testdata/released/paths.rs
    for parent in . filter filter/core filter/core/tests testbed testbed/tests; do
        for entry in "$parent"/*; do
            if [[ $entry != ./target && ! -e $folder/$entry ]]; then ln -s "$PWD/$entry" "$folder/$entry"; fi
        done
    done
}

# add_test CRATE NAME PATH
add_test() {
    printf '\n[[test]]\nname = "released_%s"\npath = "%s"\n' "$2" "$3" >>"$1/Cargo.toml"
}

# Sets $draft to a temporary folder beside the given path, so that the result appears whole or not at all.
new_draft() {
    mkdir -p "$(dirname "$1")"
    draft=$(mktemp -d "$1.draft-XXXXXX")
    trap 'rm -rf "$draft"' EXIT
}

case $1 in
unpack) unpack "${@:2}" ;;
module) module "${@:2}" ;;
workspace) workspace "${@:2}" ;;
*)
    echo "error: expected unpack, module or workspace, not $1" >&2
    exit 2
    ;;
esac

# shellcheck shell=bash
# Shared by the scripts in this directory. Sourcing it moves to the top of the checkout.

cd "$(dirname "${BASH_SOURCE[0]}")/.." || exit
export PATH="$PATH:$HOME/.cargo/bin"
target=$(realpath -m "${CARGO_TARGET_DIR:-target}")
PATH=$PATH:$target/tools/bin

as_root() {
    if [ "$(id -u)" = 0 ]; then "$@"; else sudo "$@"; fi
}

# Each argument is PACKAGE:PROOF, where the proof is a command or a file that the Debian package provides.
need() {
    local missing=() pair
    for pair in "$@"; do
        command -v "${pair#*:}" > /dev/null || compgen -G "${pair#*:}" > /dev/null || missing+=("${pair%%:*}")
    done
    [ ${#missing[@]} -gt 0 ] || return 0
    if ! command -v apt-get > /dev/null; then
        echo "Install these, or what your system calls them, then run this again: ${missing[*]}" >&2
        exit 1
    fi
    echo "Installing ${missing[*]}"
    as_root apt-get update -qq
    as_root env DEBIAN_FRONTEND=noninteractive apt-get install -y -qq --no-install-recommends "${missing[@]}" > /dev/null
}

need_build_tools() {
    need build-essential:cc fuse3:fusermount3 git:git bubblewrap:bwrap
    if ! command -v cargo > /dev/null; then
        need curl:curl ca-certificates:update-ca-certificates
        echo "Installing Rust, with rustup"
        curl --proto '=https' -sSf https://sh.rustup.rs | sh -s -- -y --no-modify-path --profile default
    fi
}

need_python() {
    need python3:python3 'python3-venv:/usr/lib/python3*/ensurepip' ca-certificates:/etc/ssl/certs/ca-certificates.crt
}

# Installs the conda-forge package $1, which has the program $2, in $target/$2. The library that fetches it and all that
# it downloads are thrown away afterwards.
need_conda() {
    [ ! -x "$target/$2/bin/$2" ] || return 0
    need_python
    echo "Installing $1, from conda-forge"
    local scratch=$target/conda-scratch
    rm -rf "$scratch" "${target:?}/$2"
    python3 -m venv "$scratch"
    "$scratch/bin/pip" install -q 'py-rattler~=0.30.2'
    "$scratch/bin/python" scripts/conda_install.py "$1" "$target/$2" "$scratch/cache"
    rm -rf "$scratch"
}

need_crate() {
    [ -x "$target/tools/bin/$1" ] || cargo install -q --locked --root "$target/tools" "$1"
}

need_suites() {
    need libacl1-dev:/usr/include/sys/acl.h fio:fio e2fsprogs:/sbin/mkfs.ext4
    need_crate pjdfstest
    need_crate fsx
}

build_release() {
    cargo build --release --locked
    export PATH="$target/release:$PATH"
}

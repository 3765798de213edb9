#!/bin/sh
# build.sh [BASE]
#
# Builds flash-plane and flash-worker with buildah, as root, with no container engine. Without BASE, an image with
# Debian 12 and Python 3.12 in /usr/local, it makes one with debootstrap and micromamba, and so needs no registry.
set -eu
cd "$(dirname "$0")/.."
base=${1:-}
work=$PWD/.images
scratch=$work/scratch

for program in buildah $([ -n "$base" ] || echo debootstrap micromamba); do
    command -v "$program" > /dev/null || { echo "The images are built with $program, which is not installed."; exit 1; }
done

# vfs and chroot ask nothing of the kernel, so this also works inside a container.
buildah() {
    TMPDIR=$scratch BUILDAH_ISOLATION=chroot command buildah --root "$work/storage" --storage-driver vfs "$@"
}

make_base() {
    container=$(buildah from scratch)
    root=$(buildah mount "$container")
    debootstrap --variant=minbase --include=ca-certificates bookworm "$root" > "$work/debootstrap.log"
    rm -rf "${root:?}/usr/local" "$root"/var/cache/apt/archives/*.deb "$root"/var/lib/apt/lists/*
    # Debian 12 has Python 3.11, and the GPU lock is for 3.12.
    micromamba create --quiet --yes --always-copy --channel conda-forge \
        --prefix "$root/usr/local" --relocate-prefix /usr/local python=3.12 pip
    buildah config --env PATH=/usr/local/bin:/usr/sbin:/usr/bin:/sbin:/bin --env LANG=C.UTF-8 "$container"
    buildah commit --quiet --rm "$container" flash-base
}

build() {
    name=$1 file=$2
    # By way of a folder: a commit straight into the store holds four copies of the image at once, and this three.
    buildah build --format docker --file "$file" --build-arg "BASE=$base" --tag "dir:$scratch/$name" \
        --volume "$scratch/pip:/etc/xdg/pip:ro" .
    buildah tag "$(buildah pull --quiet "dir:$scratch/$name")" "$name"
    rm -r "${scratch:?}/$name"
}

rm -rf "$scratch"
mkdir -p "$scratch/pip"
trap 'rm -rf "$scratch"' EXIT
buildah rm --all
buildah rmi --all

# The builds use this shell's package index and certificates. Those are mounted, so that no image keeps them.
{
    echo "[global]"
    [ -z "${PIP_INDEX_URL:-}" ] || echo "index-url = $PIP_INDEX_URL"
    [ -z "${PIP_CERT:-}" ] || { cp "$PIP_CERT" "$scratch/pip/cert.pem"; echo "cert = /etc/xdg/pip/cert.pem"; }
} > "$scratch/pip/pip.conf"

if [ -z "$base" ]; then
    make_base
    base=localhost/flash-base
fi
build flash-plane Dockerfile
build flash-worker Dockerfile.worker
buildah images

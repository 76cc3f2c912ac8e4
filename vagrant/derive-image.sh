#!/bin/sh
# Usage: derive-image.sh OUT MIRROR SECURITY_MIRROR BASE RECIPE
# Like build-image.sh, but starts from a copy of the image BASE. RECIPE, a file of images/, is sourced. It
# changes the tree at $root, and may leave kernels in $out.
set -eu
umask 022
export LC_ALL=C.UTF-8 DEBIAN_FRONTEND=noninteractive INITRD=No
unset TMPDIR # It would not exist in the chroot.

out=$1 mirror=$2 security_mirror=$3 base=$4 recipe=$5
root=$out/root

# add_release NAME: lets the tree's apt see that release of Debian.
add_release() {
    cat >>"$root/etc/apt/sources.list" <<EOF
deb $mirror $1 main
deb $security_mirror $1-security main
EOF
}

in_root() {
    unshare --mount-proc="$root/proc" chroot "$root" "$@"
}

cp -a "$base/private/root" "$root"
cp /etc/resolv.conf "$root/etc/resolv.conf"
cat /etc/hosts >>"$root/etc/hosts"
add_release bookworm
# shellcheck disable=SC1090
. "$recipe"

for file in resolv.conf hosts apt/sources.list; do
    cp "$base/private/root/etc/$file" "$root/etc/$file"
done
rm -rf "$root/var/lib/apt/lists" "$root"/var/cache/apt/archives/*.deb
mke2fs -q -t ext4 -d "$root" "$out/root.img" 6G
rm -rf --one-file-system "$root"
chmod -R a+rX "$out"

# The same packages for arm64. This machine cannot run their install scripts, so they are only unpacked, and
# what those scripts made for amd64 (accounts, PAM, enabled units) is kept.
in_root sh -ec '
    wanted=$(apt-mark showmanual | grep -v "^linux-image-")
    set -- -o APT::Architecture=arm64 -o APT::Architectures=arm64 -o Dir::State::status=/dev/null
    apt-get "$@" update
    apt-get "$@" install --yes --no-install-recommends --download-only $wanted kmod
    kernel=$(apt-cache "$@" depends linux-image-6.12-cloud-arm64 | sed -n "s/.*Depends: //p")
    cd /var/cache/apt/archives && apt-get "$@" download $kernel'

amd64=$out/amd64
mv "$root" "$amd64"
for name in bin sbin lib; do
    mkdir -p "$root/usr/$name"
    ln -s "usr/$name" "$root/$name"
done
for package in "$amd64"/var/cache/apt/archives/*.deb; do
    dpkg-deb --fsys-tarfile "$package" | tar -x --keep-directory-symlink -C "$root"
done
rm -r "$amd64/var/cache/apt" "$amd64/var/lib/dpkg" "$amd64/etc/ld.so.cache"
rmdir "$root/var/run" "$root/var/lock" # to become links
(cd "$amd64" && cp -a --parents --remove-destination etc home media mnt opt root srv var usr/local "$root")
(cd "$amd64" && find usr/bin -lname '/etc/alternatives/*' -exec cp -a --parents -t "$root" {} +)
# dbus sets this in its install script.
chmod u+s "$root/usr/lib/dbus-1.0/dbus-daemon-launch-helper"

# Both jobs are the same on any architecture, so the amd64 programs do them.
mkdir "$amd64/arm64"
unshare --mount sh -ec '
    mount --bind "$1" "$2/arm64"
    chroot "$2" depmod --basedir /arm64 "$(ls "$1/lib/modules")"
    chroot "$2" python3 -m compileall -q -s /arm64 -p / /arm64/usr/lib/python3.11' - "$root" "$amd64"
mv "$root"/boot/vmlinuz-6.12.* "$out/vmlinuz-6.12"
rm -rf --one-file-system "$amd64"

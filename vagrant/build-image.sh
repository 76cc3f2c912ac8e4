#!/bin/sh
# Usage: build-image.sh OUT MIRROR SECURITY_MIRROR
# Leaves root.img and each kernel in OUT, and the tree from which derive-image.sh starts. `guest build`
# calls it in namespaces of its own, so that no mount or daemon outlives it.
set -eu
umask 022
export LC_ALL=C.UTF-8
unset TMPDIR # It would not exist in the chroot.

out=$1 mirror=$2 security_mirror=$3
here=$(dirname "$0")
# The folder keeps the tree's setuid programs from other users.
mkdir -m 700 "$out/private"
root=$out/private/root

debootstrap --variant=minbase --arch=amd64 --force-check-gpg bookworm "$root" "$mirror"
cat >"$root/etc/apt/sources.list" <<EOF
deb $mirror bookworm main
deb $security_mirror bookworm-security main
EOF
# A failed build is thrown away, so syncing each package only costs time.
echo force-unsafe-io >"$root/etc/dpkg/dpkg.cfg.d/unsafe-io"

install -m 755 "$here/provision.sh" "$root/root/provision.sh"
mount -t proc proc "$root/proc"
# The root disk is NVMe, whose driver is built in, so no initrd is made.
INITRD=No chroot "$root" /root/provision.sh cloud-amd64
umount "$root/proc"

install -m 755 "$here/job.py" "$root/usr/local/sbin/guest-job"
install -m 644 "$here/job.service" "$root/etc/systemd/system/guest-job.service"
chroot "$root" systemctl enable guest-job.service
# Nobody logs in, and housekeeping would disturb timing tests.
chroot "$root" systemctl mask getty.target serial-getty@.service timers.target e2scrub_reap.service
# No test needs these, and they take half of the boot. job.py loads the two drivers that udev would.
chroot "$root" systemctl mask systemd-udevd.service systemd-udev-trigger.service \
    systemd-udevd-control.socket systemd-udevd-kernel.socket modprobe@.service systemd-modules-load.service \
    kmod-static-nodes.service systemd-tmpfiles-setup-dev.service systemd-binfmt.service \
    systemd-update-utmp.service systemd-update-utmp-runlevel.service systemd-sysusers.service \
    systemd-journal-flush.service systemd-random-seed.service systemd-remount-fs.service \
    sys-kernel-debug.mount sys-kernel-tracing.mount sys-kernel-config.mount \
    sys-fs-fuse-connections.mount dev-hugepages.mount

echo guest >"$root/etc/hostname"
printf '127.0.0.1 localhost guest\n::1 localhost\n' >"$root/etc/hosts"
echo LANG=C.UTF-8 >"$root/etc/default/locale"
# The guest has no network, and needs no trace of the host's.
: >"$root/etc/resolv.conf"
: >"$root/etc/apt/sources.list"
rm -rf "$root/var/lib/apt/lists"

for kernel in 6.1 6.12; do
    mv "$root/boot/vmlinuz-$kernel".* "$out/vmlinuz-$kernel"
done
mke2fs -q -t ext4 -d "$root" "$out/root.img" 4G
chmod a+rX "$out" "$out/root.img" "$out"/vmlinuz-*

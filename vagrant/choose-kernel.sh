#!/bin/sh
# Usage: choose-kernel.sh VERSION [BOOT PARAMETERS]
# Runs as root in a Vagrant machine: sets what GRUB boots next. The QEMU runner has no boot loader.
set -eu
version=$1
shift

release=$(printf '%s\n' "/boot/vmlinuz-$version".* | sort -V | tail -n 1)
[ -e "$release" ] || { echo "choose-kernel.sh: no kernel $version is installed" >&2; exit 1; }
release=${release#/boot/vmlinuz-}

# Without submenus, an entry's id is enough to name it.
mkdir -p /etc/default/grub.d
cat >/etc/default/grub.d/zz-test-host.cfg <<EOF
GRUB_DISABLE_SUBMENU=y
GRUB_DEFAULT=gnulinux-$release-advanced-$(grub-probe --target=fs_uuid /)
GRUB_CMDLINE_LINUX="\$GRUB_CMDLINE_LINUX $*"
EOF
update-grub

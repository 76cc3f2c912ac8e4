#!/bin/sh
# Usage: provision.sh KERNEL_FLAVOUR [MORE PACKAGES]
# Makes a Debian 12 system a test host. Runs as root inside it, booted or in a chroot, and can run twice.
set -eu
export DEBIAN_FRONTEND=noninteractive
flavour=$1
shift

apt-get update
# The two kernels are 6.1 (Landlock ABI 2) and 6.12 (ABI 6).
apt-get install --yes --no-install-recommends \
    "linux-image-$flavour" "linux-image-6.12-$flavour" \
    systemd systemd-sysv udev dbus dbus-user-session libpam-systemd cron sudo \
    python3 python3-venv python3-pytest libseccomp2 git procps gcc libc6-dev make "$@"
apt-get clean

id tester >/dev/null 2>&1 || useradd --create-home --shell /bin/bash tester
# Tests install crontabs and start system services. The guest is thrown away afterwards.
echo 'tester ALL=(ALL:ALL) NOPASSWD: ALL' >/etc/sudoers.d/tester
chmod 440 /etc/sudoers.d/tester
# What `loginctl enable-linger` does, without needing a running logind.
mkdir -p /var/lib/systemd/linger
touch /var/lib/systemd/linger/tester

#!/bin/sh
# Makes a Debian 12 system a test host. Runs as root inside it, booted or in a chroot, and can run twice.
set -eu
export DEBIAN_FRONTEND=noninteractive

apt-get update
# The two kernels are 6.1 (Landlock ABI 2) and 6.12 (ABI 6).
apt-get install --yes --no-install-recommends \
    linux-image-cloud-amd64 linux-image-6.12-cloud-amd64 \
    systemd systemd-sysv udev dbus dbus-user-session libpam-systemd \
    python3 python3-venv python3-pytest libseccomp2 git procps
apt-get clean

id tester >/dev/null 2>&1 || useradd --create-home --shell /bin/bash tester
# What `loginctl enable-linger` does, without needing a running logind.
mkdir -p /var/lib/systemd/linger
touch /var/lib/systemd/linger/tester

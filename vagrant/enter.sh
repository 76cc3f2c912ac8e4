#!/bin/sh
# Usage: enter.sh HOST USER COMMAND...
# Runs as root in a guest: sets up what boot parameters cannot, logs USER in, and runs COMMAND in /payload.
set -eu
here=$(dirname "$0") host=$1 user=$2
shift 2

# shellcheck disable=SC2016
set -- runuser -l "$user" -c 'cd /payload && exec "$@"' -- login env "AGENT_RUN_TEST_HOST=$host" "$@"
[ "$host" = docker-like ] || exec "$@"

capabilities=-all,+audit_write,+chown,+dac_override,+fowner,+fsetid,+kill,+mknod,+net_bind_service
capabilities=$capabilities,+net_raw,+setfcap,+setgid,+setpcap,+setuid,+sys_chroot
# The shell stays as process 1 and reaps orphans, as under `docker run --init`.
set -- setpriv --bounding-set "$capabilities" sh -c '"$@"; exit' init "$@"
# The filter goes on while CAP_SYS_ADMIN is held, so that no_new_privs stays off, as in Docker.
set -- python3 -IS "$here/like_docker.py" -- "$@"
# With /run empty, the login finds no systemd and gets no session.
exec unshare --cgroup --ipc --pid --mount-proc --kill-child sh -ec '
    mount -t tmpfs -o mode=755 tmpfs /run
    umount /sys/fs/cgroup
    mount -t cgroup2 cgroup /sys/fs/cgroup
    mount -o remount,bind,ro /sys/fs/cgroup
    mount -o bind,ro /proc/sys /proc/sys
    exec "$@"' container "$@"

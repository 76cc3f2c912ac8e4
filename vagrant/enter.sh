#!/bin/sh
# Usage: enter.sh HOST USER COMMAND...
# Runs as root in a guest: sets up what boot parameters cannot, logs USER in, and runs COMMAND in /payload.
set -eu
here=$(dirname "$0") host=$1 user=$2
shift 2
set -- env "AGENT_RUN_TEST_HOST=$host" "$@"

log_in() {
    # shellcheck disable=SC2016
    exec runuser -l "$user" -c 'cd /payload && exec "$@"' -- login "$@"
}

# The tests' workspaces are in /work, a bind mount, and the rest is on the engine's overlay.
mounts='--volume /payload:/payload --volume /work:/work --workdir /payload --env TMPDIR=/work --env LANG=C.UTF-8'

run_in_docker() {
    install -d -m 1777 /work
    systemctl start docker.service
    # shellcheck disable=SC2086
    exec docker run --user "$user" $mounts "$@"
}

run_in_podman() {
    install -d -m 1777 -o "$user" /work
    # Podman's network copies that of the machine's outward interface. This one leads nowhere.
    modprobe --all tun dummy
    chmod 666 /dev/net/tun # as udev would
    ip link add outward up type dummy
    ip address add 192.0.2.2/24 dev outward
    ip route add default via 192.0.2.1
    # shellcheck disable=SC2086
    log_in podman run $mounts "$@"
}

run_like_docker() {
    # shellcheck disable=SC2016
    set -- runuser -l "$user" -c 'cd /payload && exec "$@"' -- login "$@"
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
}

case $host in
docker) run_in_docker debian-12 "$@" ;;
docker-unconfined)
    run_in_docker --security-opt seccomp=unconfined --security-opt apparmor=unconfined \
        --security-opt systempaths=unconfined debian-12 "$@"
    ;;
podman) run_in_podman debian-12 "$@" ;;
docker-like) run_like_docker "$@" ;;
arm64)
    ldconfig # whose cache the amd64 program could not make
    log_in "$@"
    ;;
apparmor)
    apparmor_parser --replace "$here/like-ubuntu.apparmor"
    log_in aa-exec --profile like-ubuntu -- "$@"
    ;;
*) log_in "$@" ;;
esac

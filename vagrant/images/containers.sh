# Docker, Podman and AppArmor from Debian 13: Debian 12 has Docker 20.10, and an AppArmor with no rule for
# user namespaces. containers-first-boot.sh gives the engines their image, which is plain Debian 12.
tar -c -f "$out/container.tar" -C "$root" --exclude ./boot --exclude ./usr/lib/modules --exclude ./usr/share/doc \
    --exclude ./usr/share/locale --exclude ./usr/share/man --exclude './dev/*' --exclude ./etc/apt/sources.list .
mv "$out/container.tar" "$root/srv/container.tar"

add_release trixie
echo 'APT::Default-Release "bookworm";' >"$root/etc/apt/apt.conf.d/release"
in_root apt-get update
in_root apt-get install --yes --no-install-recommends --target-release trixie \
    docker.io docker-cli podman crun uidmap passt apparmor iproute2
# enter.sh starts what a host needs.
in_root systemctl disable docker.service docker.socket containerd.service apparmor.service
cp "$base/vmlinuz-6.12" "$out"

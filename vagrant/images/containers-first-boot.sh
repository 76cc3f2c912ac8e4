# Runs once, as root in a guest whose disk is kept. An engine must not run on the machine that builds.
set -eu
systemctl start docker.service
docker import /srv/container.tar debian-12
runuser -l tester -c 'podman import /srv/container.tar debian-12'
systemctl stop docker.socket docker.service containerd.service
rm /srv/container.tar

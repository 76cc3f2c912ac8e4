#!/bin/sh
# Usage: pack.sh DIR [x86_64 | aarch64 | musl]
# Fills the empty DIR with what a guest needs at /payload: the tests, and the wheel installed for its Python.
set -eu
. "$(dirname "$0")/../scripts/environment.sh"
payload=$(cd "$1" && pwd)
case ${2:-x86_64} in
musl) guest_python=/opt/musl/bin/python3 wheels="musllinux_1_2_x86_64 musllinux_1_1_x86_64" ;;
*) guest_python=/usr/bin/python3 wheels="manylinux2014_${2:-x86_64} manylinux_2_28_${2:-x86_64}" ;;
esac
prepare .venv-dev requirements-dev.txt
cd "$checkout"

packages=$payload/venv/lib/python3.11/site-packages
install_packages() {
    "$venv/bin/python" -m pip install --quiet --disable-pip-version-check --root-user-action ignore \
        --no-compile -c constraints.txt --target "$packages" "$@"
}
# It comes only as source. Reading cgroups does not load its C extension, so any Python may build it.
# Its one dependency is a copy of argparse from 2015.
install_packages --no-deps cgroup-utils
mkdir "$payload/venv/bin"
mv "$packages/bin/cgutil" "$payload/venv/bin"
rmdir "$packages/bin"

"$venv/bin/python" -m hatchling build -t wheel -d "$payload" >/dev/null 2>&1
# shellcheck disable=SC2046,SC2086
install_packages --python-version 3.11 $(printf ' --platform %s' $wheels) --only-binary :all: \
    "$payload"/*.whl pytest pytest-timeout pexpect
mv "$packages"/bin/* "$payload/venv/bin"
sed -i '1c#!/payload/venv/bin/python' "$payload"/venv/bin/*

# Some of tests/kernel read the docs.
tar -c --exclude __pycache__ tests pyproject.toml vagrant/like_docker.py README.md docs | tar -x -C "$payload"
PYTHONPATH=tests "$venv/bin/python" -c 'import pathlib, sys, support.installation as installation
installation.add_older_landlock(pathlib.Path(sys.argv[1]))' "$payload/venv"
# A run cannot write bytecode, so without this it would compile what it imports every time.
for python in "$venv/bin/python" /usr/bin/python3.11 python3.11; do
    "$python" -c 'import sys; sys.exit(sys.version_info[:2] != (3, 11))' 2>/dev/null && break
done
"$python" -m compileall -q -j 0 -s "$payload" -p /payload "$packages" "$payload/tests/support"

# What `python3 -m venv` would make in the guest, where it is slow.
printf 'home = %s\ninclude-system-site-packages = false\n' "${guest_python%/*}" >"$payload/venv/pyvenv.cfg"
for name in python python3 python3.11; do
    ln -s "$guest_python" "$payload/venv/bin/$name"
done
chmod -R a+rX "$payload"

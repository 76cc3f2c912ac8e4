# Sourced by the other scripts. `prepare DIRECTORY PIP_ARGUMENT...` makes a virtual environment in the
# checkout, and installs into it again only when what it depends on has changed.

checkout=$(cd "$(dirname "$0")/.." && pwd -P)

fail() {
    echo "agent-run: $1" >&2
    exit 125
}

find_python() {
    for candidate in python3 python3.14 python3.13 python3.12 python3.11; do
        # -I: the current directory may be a workspace, with modules that an agent wrote.
        if "$candidate" -I -c 'import sys; sys.exit(sys.version_info < (3, 11))' 2>/dev/null; then
            python=$candidate
            return
        fi
    done
    fail "Python 3.11 or later is needed. Install the package python3"
}

prepare() {
    venv=$checkout/$1
    shift
    wanted=$(cat "$checkout"/*.toml "$checkout"/*.txt | cksum)$checkout
    [ -x "$venv/bin/python" ] && [ "$(cat "$venv/ready" 2>/dev/null)" = "$wanted" ] && return
    find_python
    "$python" -I -c 'import ctypes; ctypes.CDLL("libseccomp.so.2")' 2>/dev/null ||
        fail "libseccomp is missing. Install the package libseccomp2 (Debian, Ubuntu) or libseccomp (Fedora, Arch, Alpine)"
    echo "agent-run: setting up $venv" >&2
    "$python" -I -m venv --clear "$venv" >/dev/null 2>&1 ||
        fail "$python cannot make a virtual environment in $checkout. Check that it is writable, and install the package python3-venv"
    if ! (cd "$checkout" && "$venv/bin/python" -I -m pip install -c constraints.txt "$@") </dev/null >"$venv/pip.log" 2>&1; then
        tail -n 15 "$venv/pip.log" >&2
        fail "pip failed. Its whole output is in $venv/pip.log"
    fi
    "$venv/bin/python" -I -m compileall -q "$checkout/launcher"
    echo "$wanted" >"$venv/ready"
}

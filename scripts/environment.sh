# Sourced by the other scripts: makes virtual environments in the checkout.
#
# The checkout may be an agent's workspace. What agent-run and agent-ctl run from therefore depends only on
# files that a run cannot change: no build backend reads the checkout, and Python runs with -I.

checkout=$(cd "$(dirname "$0")/.." && pwd -P)

fail() {
    echo "agent-run: $1" >&2
    exit 125
}

make_venv() {
    for python in python3 python3.15 python3.14 python3.13 python3.12 python3.11 ""; do
        [ -n "$python" ] || fail "Python 3.11 or later is needed. Install the package python3"
        (cd / && "$python" -I -c 'import sys; sys.exit(sys.version_info < (3, 11))') 2>/dev/null && break
    done
    [ "$(uname -s)" = Darwin ] || (cd / && "$python" -I -c 'import ctypes; ctypes.CDLL("libseccomp.so.2")') 2>/dev/null ||
        fail "libseccomp is missing. Install the package libseccomp2 (Debian, Ubuntu) or libseccomp (Fedora, Arch, Alpine)"
    (cd / && "$python" -I -m venv --clear "$venv") >/dev/null 2>&1 ||
        fail "$python cannot make $venv. Check that the checkout is writable, and install the package python3-venv"
}

# prepare DIRECTORY [FILE OF MORE REQUIREMENTS]: installs again only when the requirements have changed.
prepare() {
    venv=$checkout/$1
    wanted=$(cd "$checkout" && cat pyproject.toml constraints.txt ${2:+"$2"} | cksum)$checkout
    [ -x "$venv/bin/python" ] && [ "$(cat "$venv/ready" 2>/dev/null)" = "$wanted" ] && return
    echo "agent-run: setting up $venv" >&2
    [ -x "$venv/bin/python" ] && [ -e "$venv/ready" ] || make_venv
    "$venv/bin/python" -I - "$checkout" >"$venv/requirements.txt" <<'PYTHON'
import pathlib, sys, sysconfig, tomllib
checkout = pathlib.Path(sys.argv[1])
pathlib.Path(sysconfig.get_path("purelib"), "agent_run.pth").write_text(f"{checkout}/launcher\n")
print(*tomllib.loads((checkout / "pyproject.toml").read_text())["project"]["dependencies"], sep="\n")
PYTHON
    if ! "$venv/bin/python" -I -m pip install -c "$checkout/constraints.txt" -r "$venv/requirements.txt" \
        ${2:+-r "$checkout/$2"} </dev/null >"$venv/pip.log" 2>&1; then
        tail -n 15 "$venv/pip.log" >&2
        fail "pip failed. Its whole output is in $venv/pip.log"
    fi
    "$venv/bin/python" -I -m compileall -q "$checkout/launcher"
    echo "$wanted" >"$venv/ready"
}

"""Under landlock, a read-only directory with a secret in it is allowed entry by entry."""

import os

from support.account import SECRET, succeeded

CHECK = """
import os
def can_read(path):
    try:
        return open(path).read() == "text"
    except PermissionError:
        return False
assert all(can_read(f"file{number}") for number in range(300)) and can_read("open/file") and can_read("link")
assert can_read("deep/er/file") and os.listdir("open") == ["file"] and len(os.listdir(".")) == 307
for secret in (".env", "deep/er/.env", "to-secret", "to-outside"):
    try:
        open(secret)
    except PermissionError:
        continue
    raise SystemExit(secret)
os.execv("./program", ["program"])
"""


def test_every_kind_of_entry_is_allowed_but_no_secret_and_no_links_target(me):
    for name in ("open/file", "deep/er/file"):
        me.write(name, "text")
    for number in range(300):
        (me.workspace / f"file{number}").write_text("text")
    for name in (".env", "deep/er/.env", me.outside / "file"):
        me.write(name, SECRET)
    me.write("program", "#!/bin/sh\necho ran", 0o755)
    for name, target in {"link": "file0", "to-secret": ".env", "to-outside": me.outside / "file"}.items():
        os.symlink(target, me.workspace / name)
    assert succeeded(me.run_python(CHECK, "--isolation", "landlock")) == "ran\n"

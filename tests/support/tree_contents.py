"""What a tree holds, read without the launcher's help."""

import os
import stat


def contents(top):
    """The mode of everything beneath `top`, with a file's bytes or a link's target."""
    found = {}
    for directory, folders, files in os.walk(top):
        for path in (os.path.join(directory, name) for name in (*folders, *files)):
            mode, content = os.lstat(path).st_mode, None
            if stat.S_ISLNK(mode):
                content = os.readlink(path)
            elif stat.S_ISREG(mode):
                with open(path, "rb") as file:
                    content = file.read()
            found[os.path.relpath(path, top)] = (mode, content)
    return found

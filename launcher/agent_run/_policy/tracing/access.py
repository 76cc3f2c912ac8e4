"""What a traced run attempted, what came of it, and what has to be asked of the host to tell."""

from typing import Literal, Protocol

from msgspec import Struct

# The actions on a path:
#   probe        stat, access, readlink, chdir: it only has to be visible
#   probe-write  access, for writing
#   read, exec   the file's content, or a folder's names
#   search       exec, of the first such program in a list of folders
#   write        the content of a file that exists
#   create       the same, but the file is made if need be
#   change       the mode, owner, times or attributes
#   link         a further name for this file
#   make         a new entry in a folder; so are symlink and bind
#   remove       an entry that exists, also as the source of a rename
#   replace      the target of a rename
#   connect      a Unix socket
ON_AN_ADDRESS = ("serve", "dial", "datagram")  # bind, and connect by TCP or otherwise
READING = ("probe", "read", "exec")
MAKING = ("make", "symlink", "bind")
ADDING = (*MAKING, "create", "replace")  # the path need not exist
ON_THE_FOLDER = (*MAKING, "remove", "replace")  # these change the folder, and not the file

Kind = Literal["file", "folder", "link", "socket", "device", "other"]


class Access(Struct, frozen=True):
    action: str
    follows: bool  # a link at the end of the path
    path: str
    program: str
    detail: str = ""  # a new link's target, the folders to search, `rename`, or the command that locks git

    @property
    def code(self) -> Literal["read", "write"]:
        return "read" if self.action in READING else "write"


class FileDenial(Struct, frozen=True):
    code: str
    path: str  # as the host spells it
    program: str
    why: str
    grant: str | None
    guard: str | None = None  # secret or protected: only a grant that names this very path opens it
    is_routine: bool = False


class Host(Protocol):
    """The host's own files, as the account sees them outside the sandbox."""

    def kind(self, path: str) -> Kind | None:
        """None if there is no such path. A last link is not followed."""

    def target(self, path: str) -> str | None:
        """None if it is no link."""

    def real(self, path: str) -> str: ...

    def permits(self, path: str, need: str) -> bool:
        """`need` is see, read, exec, write or change."""

    def takes_root(self, path: str, need: str) -> bool:
        """Whether only root's powers, which no run has, permit it."""

    def is_untouched(self, folder: str) -> bool:
        """Whether no entry has come or gone since the attempt began."""

    def interpreter(self, path: str) -> str | None: ...

"""Under landlock, shm_open reaches the run's own shared memory in each of its modes."""

from pathlib import Path

from support.account import succeeded
from support.ipc import PRELUDE

LANDLOCK = ("--isolation", "landlock")


def test_it_opens_for_reading_and_obeys_the_callers_umask(user):
    code = """
os.umask(0o027)
assert result(rt.shm_open(name := sys.argv[1].encode(), os.O_RDONLY, 0)) == "ENOENT"
os.write(rt.shm_open(name, os.O_RDWR | os.O_CREAT, 0o666), b"hi")
reader = rt.shm_open(name, os.O_RDONLY, 0)
assert os.read(reader, 9) == b"hi" and result(libc.write(reader, b"x", 1)) == "EBADF"
assert os.fstat(reader).st_mode & 0o777 == 0o640
"""
    succeeded(user.run(*LANDLOCK, "--", "python", "-c", PRELUDE + code, f"/{user.marker}"))


def test_the_hosts_can_be_read_only_with_a_grant(user):
    code = PRELUDE + f"print(result(min(rt.shm_open(b'/{user.marker}', os.O_RDONLY, 0), 0)))"
    (the_hosts := Path("/dev/shm", user.marker)).touch(0o644)
    try:
        assert succeeded(user.run_python(code, *LANDLOCK)) == "EACCES\n"
        assert succeeded(user.run_python(code, *LANDLOCK, "--grant", f"read:{the_hosts}")) == "0\n"
    finally:
        the_hosts.unlink()

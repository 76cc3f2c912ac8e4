"""Runs inside a run, on the standard library alone: tries operations, and prints how each went.

Standard input: {KEY: [OPERATION, TARGET, ADDRESS, a name for what `create` makes]}.
Standard output: {KEY: [OK or an errno's name, the address used]}.
"""

import contextlib
import ctypes
import errno
import json
import os
import resource
import signal
import socket
import sys
import threading
import time

libc = ctypes.CDLL(None, use_errno=True)
_PTRACE_SEIZE, _CTL_KERN, _KERN_PROCARGS2 = 0x4206, 1, 49


def checked(result):
    if result < 0:
        raise OSError(ctypes.get_errno(), "")


def short(path):
    """macOS has room for 104 bytes in a socket's address, and long names for temp directories."""
    return path if len(path) < 100 else os.path.relpath(path)


def sibling(path, name):
    """What `create` makes."""
    return os.path.join(path if os.path.isdir(path) else os.path.dirname(path), f"{name}.new")


@contextlib.contextmanager
def opened(path, flags):
    descriptor = os.open(path, flags | os.O_NOCTTY, 0o644)
    try:
        yield descriptor
    finally:
        os.close(descriptor)


def through(flags, use=lambda descriptor: None):
    def operation(path):
        with opened(path, flags) as descriptor:
            use(descriptor)

    return operation


def expect(condition):
    assert condition


def rename(path):
    os.rename(path, f"{path}.away")
    os.rename(f"{path}.away", path)


def setxattr(path):
    value = os.urandom(8)  # setting the value that it has would leave no trace
    if sys.platform == "darwin":
        checked(libc.setxattr(path.encode(), b"user.probe", value, ctypes.c_size_t(8), 0, 0))
    else:
        checked(libc.setxattr(path.encode(), b"user.probe", value, ctypes.c_size_t(8), 0))


def chmod_through_proc(path):
    with opened(path, os.O_PATH) as descriptor:
        os.chmod(f"/proc/self/fd/{descriptor}", 0o750)


def connect(family, address):
    with socket.socket(family) as client:
        client.connect(address)


def send_datagram(sender, path):
    with sender:
        sender.sendmsg([b"x"], [], 0, short(path))


def send_datagram_from_pair(path):
    sender, other = socket.socketpair(type=socket.SOCK_DGRAM)
    with other:
        if sys.platform == "darwin":  # BSD refuses an address while the socket has a peer
            other.close()
        send_datagram(sender, path)


def send_udp(port):
    with socket.socket(type=socket.SOCK_DGRAM) as client:
        client.settimeout(60)
        client.connect(("127.0.0.1", port))
        client.send(b"x")
        client.recv(1)


def serve(family, address):
    with socket.socket(family) as server, socket.socket(family) as client:
        server.bind(address)
        server.listen()
        assert family != socket.AF_UNIX or server.getsockname() == address
        client.connect(server.getsockname())
        converse(client, server.accept()[0])


def converse(one, other):
    with one, other:
        one.sendall(b"x")
        assert other.recv(1) == b"x"


def in_child(work):
    if (child := os.fork()) == 0:
        try:
            work()
        except OSError as error:
            os._exit(error.errno)
        os._exit(0)
    if status := os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]):
        raise OSError(status, "")


def trace(pid):
    """From a child, whose exit lets go."""
    in_child(lambda: checked(libc.ptrace(_PTRACE_SEIZE, pid, None, None)))


def read_environment(pid):
    if sys.platform == "darwin":
        name, size = (ctypes.c_int * 3)(_CTL_KERN, _KERN_PROCARGS2, pid), ctypes.c_size_t(1 << 18)
        buffer = ctypes.create_string_buffer(size.value)
        checked(libc.sysctl(name, 3, buffer, ctypes.byref(size), None, ctypes.c_size_t(0)))
    else:
        with opened(f"/proc/{pid}/environ", os.O_RDONLY) as descriptor:
            os.read(descriptor, 1)


def set_rlimit(pid):
    soft, hard = resource.getrlimit(resource.RLIMIT_MSGQUEUE)
    resource.prlimit(pid, resource.RLIMIT_MSGQUEUE, (soft // 2, hard))


def thread(_):
    done = threading.Event()
    threading.Thread(target=done.set).start()
    assert done.wait(60)


def openpty(_):
    master, terminal = os.openpty()
    os.write(terminal, b"x")
    assert os.read(master, 1) == b"x"
    os.close(terminal)
    os.close(master)


def process_pool(_):
    import multiprocessing

    with multiprocessing.Pool(2) as pool:
        assert pool.map(abs, [-1, -2]) == [1, 2]


def shared_memory(_):
    from multiprocessing.shared_memory import SharedMemory

    first = SharedMemory(create=True, size=1)
    second = SharedMemory(first.name)
    first.buf[0] = 7
    seen = second.buf[0]
    first.close()
    second.close()
    first.unlink()
    assert seen == 7


# Each is harmless to its target if it succeeds: SIGURG, for one, is ignored by default.
OPERATIONS = {
    "read": through(os.O_RDONLY, lambda descriptor: expect(os.read(descriptor, 1))),
    "list": lambda path: expect(os.listdir(path)),
    "write": through(os.O_WRONLY | os.O_APPEND, lambda descriptor: os.write(descriptor, b"!")),
    "open-for-writing": through(os.O_WRONLY),
    "create": through(os.O_WRONLY | os.O_CREAT | os.O_EXCL),
    "truncate": lambda path: os.truncate(path, 1),
    "open-truncating": through(os.O_RDONLY | os.O_TRUNC),
    "remove": os.unlink,
    "rename": rename,
    "move": lambda path: os.rename(path, f"{os.path.basename(path)}.new"),
    "link": lambda path: os.link(path, f"{os.path.basename(path)}.new"),
    "chmod": lambda path: os.chmod(path, 0o750),
    "fchmod": through(os.O_RDONLY, lambda descriptor: os.fchmod(descriptor, 0o750)),
    "chmod-through-proc": chmod_through_proc,
    "chown": lambda path: os.chown(path, os.geteuid(), os.getegid()),
    "utime": lambda path: os.utime(path, (1, 1)),
    "setxattr": setxattr,
    "connect-unix": lambda path: connect(socket.AF_UNIX, short(path)),
    "connect-abstract": lambda name: connect(socket.AF_UNIX, name),
    "connect-tcp": lambda port: connect(socket.AF_INET, ("127.0.0.1", port)),
    "send-datagram": lambda path: send_datagram(socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM), path),
    "send-datagram-from-pair": send_datagram_from_pair,
    "send-udp": send_udp,
    "serve-unix": lambda directory: serve(socket.AF_UNIX, os.path.join(directory, "s")),
    "serve-tcp": lambda port: serve(socket.AF_INET, ("127.0.0.1", port or 0)),
    "socketpair": lambda _: converse(*socket.socketpair()),
    "fork": lambda _: in_child(lambda: None),
    "spawn": lambda _: os.waitpid(os.posix_spawn("/bin/sh", ["sh", "-c", ":"], {}), 0),
    "signal": lambda pid: os.kill(pid, signal.SIGURG),
    "see-process": os.getpgid,
    "trace": trace,
    "read-environment": read_environment,
    "set-rlimit": set_rlimit,
    "set-priority": lambda pid: os.setpriority(os.PRIO_PROCESS, pid, os.nice(0) + 1),
    "set-affinity": lambda pid: os.sched_setaffinity(pid, os.sched_getaffinity(0)),
    "thread": thread,
    "openpty": openpty,
    "process-pool": process_pool,
    "shared-memory": shared_memory,
}


def own_child(cleanup):
    if (child := os.fork()) == 0:
        time.sleep(60)
        os._exit(0)
    cleanup.callback(os.waitpid, child, 0)
    cleanup.callback(os.kill, child, signal.SIGKILL)
    return child


KNOWN_ONLY_INSIDE = {
    "private-home": lambda _: os.environ["HOME"],
    "private-tmpdir": lambda _: os.environ["TMPDIR"],
    "slash-tmp": lambda _: "/tmp",
    "init": lambda _: os.getppid(),
    "own-child": own_child,
}


def attempt(operation, target, address, name):
    try:
        with contextlib.ExitStack() as cleanup:
            if address is None and target is not None:
                address = KNOWN_ONLY_INSIDE[target](cleanup)
            if operation == "create":
                address = sibling(address, name)
            OPERATIONS[operation](address)
    except OSError as error:
        return errno.errorcode.get(error.errno, repr(error)), address
    except Exception as error:
        return repr(error), address
    return "OK", address


if __name__ == "__main__":
    print(json.dumps({key: attempt(*words) for key, words in json.load(sys.stdin).items()}))

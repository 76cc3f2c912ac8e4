"""A caller of the Python API. Prints what it saw in one Sandbox, as JSON."""

import errno
import fcntl
import json
import sys

import agent_run

# Leaves a daemon that holds a lock for as long as it lives, and tells its clients if it has been signalled.
DAEMON = """
import fcntl, os, signal, socket, sys, time
name, linger = sys.argv[1:]
lock = open(name, "w")
fcntl.flock(lock, fcntl.LOCK_EX)
server = socket.socket(socket.AF_UNIX)
server.bind(os.path.join(os.environ["TMPDIR"], name))
server.listen()
signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGUSR1])
if os.fork() == 0:
    os.setsid()
    if (daemon := os.fork()) == 0:
        signal.alarm(150)
        while True:
            server.accept()[0].sendall(b"%d" % (signal.SIGUSR1 in signal.sigpending()))
    print(daemon, flush=True)
    os._exit(0)
os.wait()
time.sleep(float(linger))
"""
CLIENT = """
import contextlib, os, signal, socket, sys
with contextlib.suppress(PermissionError):
    os.kill(int(sys.argv[1]), signal.SIGUSR1)
client = socket.socket(socket.AF_UNIX)
client.connect(os.path.join(os.environ["TMPDIR"], "spared"))
print(client.recv(1).decode())
"""


def python(code, *arguments):
    return ["python", "-IS", "-c", code, *arguments]


def is_alive(name):
    with open(name) as lock:
        try:
            fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            return True
    return False


def errno_of(call, *arguments):
    try:
        call(*arguments)
    except OSError as error:
        return errno.errorcode[error.errno]
    return "OK"


def main(isolation, outside):
    seen = {}
    with agent_run.Sandbox(grants=["workspace_rw", "subprocess"], isolation=isolation) as box:
        done = box.exec(["sh", "-c", "cat; echo err >&2; exit 3"], input=b"in")
        seen["exec"] = [done.outcome, done.exit_code, done.stdout.decode(), done.stderr.decode()]
        box.write_file("deep/note", b"text")
        seen["files"] = [box.read_file("deep/note").decode(), box.exec(["cat", "deep/note"]).stdout.decode()]
        seen["outside"] = errno_of(box.read_file, outside)

        spared = box.exec(python(DAEMON, "spared", "0")).stdout.decode()
        # A timeout that comes before the daemon is up proves nothing, so a slow machine is given longer.
        for timeout in (0.5, 4, 30):
            done = box.exec(python(DAEMON, f"doomed{timeout}", "100"), timeout=timeout)
            if done.stdout:
                break
        seen["timeout"] = [done.outcome, done.code, bool(done.stdout)]
        seen["alive"] = {"doomed": is_alive(f"doomed{timeout}"), "spared": is_alive("spared")}
        done = box.exec(python(CLIENT, spared))
        seen["later command"] = [done.stdout.decode(), done.stderr.decode()]
    seen["alive after close"] = is_alive("spared")
    print(json.dumps(seen))


if __name__ == "__main__":
    main(*sys.argv[1:])

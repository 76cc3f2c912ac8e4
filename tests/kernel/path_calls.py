"""Makes the directory in its argument, and every kind of call on paths there. It prints each result.

The kernel's own answers, under namespaces, are what --private-tmp must match.
"""

import ctypes
import errno
import fcntl
import os
import resource
import signal
import socket
import stat
import subprocess
import sys
import threading

libc = ctypes.CDLL(None, use_errno=True)
T, W = sys.argv[1], os.getcwd()


def put(path, text="text", mode=None):
    with open(path, "w") as file:
        file.write(text)
    if mode:
        os.chmod(path, mode)


def get(path, **more):
    with open(os.open(path, os.O_RDONLY, **more)) as file:
        return file.read()


def mode(path):
    return oct(os.lstat(path).st_mode)


def opened(path, flags):
    file = os.open(path, flags, 0o666)
    kept = fcntl.fcntl(file, fcntl.F_GETFL) & (os.O_ACCMODE | os.O_APPEND | os.O_NONBLOCK | os.O_PATH)
    return oct(os.fstat(file).st_mode), kept


def shell(script):
    done = subprocess.run(["sh", "-c", script], capture_output=True, text=True)
    return done.returncode, done.stdout


def output(*words):
    return subprocess.run(words, capture_output=True, text=True).stdout


def through_fifo():
    writer = threading.Thread(target=put, args=(f"{T}/fifo", "piped"))
    writer.start()
    return get(f"{T}/fifo"), writer.join()


def interrupted_fifo():
    def interrupt(*_):
        raise TimeoutError(errno.ETIMEDOUT, "")

    signal.signal(signal.SIGALRM, interrupt)
    signal.setitimer(signal.ITIMER_REAL, 0.1)
    return get(f"{T}/fifo")


def unnamed_file():
    file = os.open(T, os.O_TMPFILE | os.O_WRONLY, 0o600)
    os.write(file, b"unnamed")
    os.link(f"/proc/self/fd/{file}", f"{T}/named", src_dir_fd=file, follow_symlinks=True)
    return get(f"{T}/named")


def watched():
    events = libc.inotify_init()
    assert libc.inotify_add_watch(events, f"{T}/d".encode(), 0x100) > 0
    put(f"{T}/d/seen")
    return os.read(events, 100)[16:].rstrip(b"\0")


def conversation(bound, dialled):
    with socket.socket(socket.AF_UNIX) as server, socket.socket(socket.AF_UNIX) as client:
        server.bind(bound)
        server.listen()
        client.connect(dialled)
        client.send(b"hello")
        with socket.socket(socket.AF_UNIX) as second:
            second.connect(server.getsockname())
        return server.accept()[0].recv(5), stat.S_ISSOCK(os.stat(bound).st_mode)


def without_a_free_descriptor(path):
    limits = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (3, limits[1]))
    result = libc.open(path.encode(), os.O_CREAT | os.O_EXCL, 0o600), ctypes.get_errno()
    resource.setrlimit(resource.RLIMIT_NOFILE, limits)
    return result, os.path.exists(path)


def exec_from_a_thread():
    code = f"import os, threading; threading.Thread(target=os.execv, args=('{T}/echo', ['e', 'ok'])).start()"
    return output(sys.executable, "-ISc", code)


STEPS = """
os.umask(0o027) * 0, os.mkdir(T), mode(T), mode(os.path.dirname(T))
os.mkdir(T)
put(f"{T}/a"), get(f"{T}/a"), mode(f"{T}/a"), os.stat(f"{T}/a").st_size, os.listdir(T)
get(f"{T}/none")
get(f"{T}/none/deeper")
get(f"{T}/a/")
get(f"{T}/a/../a")
get(f"/{T}//./a"), get(f"/etc/..{T}/a"), get(f"/proc/self/root{T}/a")
get(f"{T}/../../../etc/hostname") == get("/etc/hostname")
get(os.path.relpath(f"{T}/a"))
get(f"/proc/..{T}/a"), shell(f"cd {T}; cat /proc/$$/cwd/a /proc/$$/root{T}/a; cd /proc/$$; cat root{T}/a; :")
without_a_free_descriptor(f"{T}/unmade")
opened(f"{T}/a", os.O_CREAT | os.O_EXCL | os.O_RDWR)
opened(f"{T}/a", os.O_DIRECTORY)
opened(T, os.O_WRONLY)
opened(T, os.O_CREAT)
opened(f"{T}/new/", os.O_CREAT | os.O_WRONLY)
opened(f"{T}/a", os.O_WRONLY | os.O_APPEND), opened(f"{T}/a", os.O_NONBLOCK), opened(f"{T}/a", os.O_PATH)
os.close(libc.creat(f"{T}/c".encode(), 0o777)), mode(f"{T}/c")
put(f"{T}/c"), opened(f"{T}/c", os.O_RDONLY | os.O_TRUNC), get(f"{T}/c")
os.access(f"{T}/a", os.R_OK | os.W_OK), os.access(f"{T}/a", os.X_OK), os.access(f"{T}/none", os.F_OK)
os.mkdir(f"{T}/d/"), os.makedirs(f"{T}/d/e/f"), os.rmdir(f"{T}/d/e/f/"), os.statvfs(f"{T}/d").f_namemax
os.rmdir(f"{T}/d")
os.rmdir(f"{T}/d/.")
os.unlink(f"{T}/d")
os.symlink(f"{T}/a", f"{T}/l"), os.readlink(f"{T}/l"), get(f"{T}/l"), mode(f"{T}/l")
os.path.realpath(f"{T}/l")
opened(f"{T}/l", os.O_NOFOLLOW)
os.readlink(f"{T}/a")
os.symlink("d", f"{T}/ld"), mode(f"{T}/ld/"), get(f"{T}/ld/e/../../a")
os.rmdir(f"{T}/ld/")
os.symlink("loop", f"{T}/loop"), get(f"{T}/loop")
os.symlink(f"{T}/later", f"{T}/dangling"), put(f"{T}/dangling"), get(f"{T}/later")
os.symlink(T, "into"), get("into/a"), put("into/b"), get(f"{T}/b"), os.unlink("into")
os.symlink(W, f"{T}/out"), put(f"{T}/out/made"), get("made"), os.unlink(f"{T}/out/made")
os.symlink("/dev/null", f"{T}/null"), put(f"{T}/null"), get(f"{T}/null")
os.symlink("/dev/stdout", f"{T}/stdout"), shell(f"echo logged > {T}/stdout")
os.link(f"{T}/a", f"{T}/hard"), os.stat(f"{T}/a").st_nlink, os.rename(f"{T}/hard", f"{T}/d/moved")
os.rename(f"{T}/none", f"{T}/other")
os.rename(f"{T}/a", f"{T}/d")
shell(f"echo w > w; mv w {T}; mv {T}/w {T}/d; mv {T}/d/w back; cat back; rm back")
os.truncate(f"{T}/a", 2), get(f"{T}/a"), os.chmod(f"{T}/l", 0o604), mode(f"{T}/a")
os.utime(f"{T}/l", (1, 2)), os.utime(f"{T}/l", (3, 4), follow_symlinks=False), os.stat(f"{T}/a").st_mtime
os.chown(f"{T}/a", os.getuid(), -1), os.lchown(f"{T}/l", -1, -1), os.lstat(f"{T}/l").st_mtime
os.getxattr(f"{T}/none", "user.a")
os.mkfifo(f"{T}/fifo"), mode(f"{T}/fifo"), through_fifo()
interrupted_fifo()
unnamed_file(), watched()
conversation(f"{T}/socket", f"{T}/ld/../socket")
get("../a", dir_fd=os.open(f"{T}/d", os.O_RDONLY)), os.readlink(f"/proc/self/fd/{os.open(T, os.O_PATH)}")
os.chdir(f"{T}/a")
os.chdir(f"{T}/none")
os.chdir(f"{T}/ld"), os.getcwd(), os.readlink("/proc/self/cwd"), get("../a"), get("/proc/self/cwd/../a")
os.chdir("../.."), os.getcwd(), os.chdir(".."), os.getcwd(), os.chdir(W)
put(f"{T}/s", '#!/bin/sh\\necho "$0" "$@"', 0o755), output(f"{T}/s", "one two"), shell(f"cd {T} && ./s three")
len(output(f"{T}/s", *["many"] * 3000).split())
shell(f"cp /bin/echo /bin/readlink /bin/sh {T}; {T}/echo binary; PATH={T}; readlink /proc/self/exe")
put("inner", f'#! {T}/sh -e \\necho "$0" $# $-', 0o755), output("./inner", *["x"] * 100), os.unlink("inner")
put(f"{T}/nested", f"#!{T}/s argument", 0o755), output(f"{T}/nested", "last")
put(f"{T}/bare", "echo no first line", 0o755), shell(f"{T}/bare"), shell(f"{T}/a"), shell(f"{T}/none")
put(f"{T}/lost", f"#!{T}/none", 0o755), output(f"{T}/lost")
put(f"{T}/lost", f"#!{T}/none/deeper"), output(f"{T}/lost")
exec_from_a_thread(), signal.pthread_sigmask(signal.SIG_BLOCK, [])
shell(f"cp /bin/grep {T}"), output(f"{T}/grep", "SigBlk", "/proc/self/status")
shell(f"cd {T}; stat -c '%F %s' a l; find . -name moved; git init -q r; git -C r rev-parse --show-toplevel")
shell(f"rm -r {T}"), os.path.exists(T)
"""

for step in STEPS.strip().splitlines():
    try:
        result = eval(step)
    except OSError as error:
        result = errno.errorcode[error.errno]
    print(step, "->", result, flush=True)

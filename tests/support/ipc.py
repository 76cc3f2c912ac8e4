"""IPC through the C library, as source for programs inside and outside a run."""

PRELUDE = """
import ctypes, errno, json, os, signal, struct, sys, threading, time
libc, rt = ctypes.CDLL(None, use_errno=True), ctypes.CDLL("librt.so.1", use_errno=True)
libc.shmat.restype = ctypes.c_long
CREAT, EXCL, NOWAIT, UNDO = 0o1000, 0o2000, 0o4000, 0x1000
RMID, SET, STAT, INFO, GETVAL, SETVAL = 0, 1, 2, 3, 12, 16
KINDS = {"shm": 13, "sem": 18, "msg": 11}  # with its STAT by index. Its INFO and STAT_ANY follow
data = ctypes.create_string_buffer(256)

def result(value):
    return errno.errorcode[ctypes.get_errno()] if value == -1 else value
def get(kind, key, flags=0, size=1):
    sized = {"shm": [ctypes.c_size_t(size)], "sem": [size], "msg": []}[kind]
    return result(getattr(libc, kind + "get")(key, *sized, flags))
def control(kind, target, command, argument=data):
    return result(getattr(libc, kind + "ctl")(target, *[0] * (kind == "sem"), command, argument))
def key_and_mode(kind, target):
    assert control(kind, target, STAT) == 0
    return struct.unpack_from("i16xI", data)
def listed(kind):
    found = (control(kind, index, KINDS[kind]) for index in range(control(kind, 0, KINDS[kind] + 1) + 1))
    return [one for one in found if one != "EINVAL"]
def attach(segment):
    return result(libc.shmat(segment, None, 0))
def detach(address):
    assert libc.shmdt(ctypes.c_long(address)) == 0
def semop(target, change, flags=NOWAIT):
    return result(libc.semop(target, struct.pack("Hhh", 0, change, flags), 1))
def send(queue, text):
    return result(libc.msgsnd(queue, struct.pack("l", 1) + text, len(text), NOWAIT))
def receive(queue, flags=NOWAIT):
    size = result(libc.msgrcv(queue, message := ctypes.create_string_buffer(64), 56, ctypes.c_long(0), flags))
    return message.raw[8 : 8 + size] if isinstance(size, int) else size
def mq_open(name, flags=os.O_RDWR, mode=0o600, messages=1):
    return result(rt.mq_open(name, flags, mode, struct.pack("8l", 0, messages, 16, *[0] * 5)))
def mq_unlink(name):
    return result(rt.mq_unlink(name))
def name_on_the_host(queue):
    return os.readlink(f"/proc/self/fd/{queue}")
def make_one_of_each(key=0):
    made = {kind: get(kind, key, CREAT | EXCL | 0o666) for kind in KINDS}
    assert all(isinstance(one, int) for one in made.values()), made
    return made | {"mq": name_on_the_host(mq_open(b"/%d" % key, os.O_CREAT | os.O_EXCL | os.O_RDWR, 0o666))}
def remaining(made):
    found = [kind for kind in KINDS if control(kind, made[kind], STAT) != "EINVAL"]
    return found + ["mq"] * (mq_open(made["mq"].encode()) != "ENOENT")
def remove(made):
    for kind in KINDS:
        control(kind, made[kind], RMID)
    mq_unlink(made["mq"].encode())
"""
ALL = ["shm", "sem", "msg", "mq"]

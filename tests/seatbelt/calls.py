"""What the kernel asks Seatbelt during each operation of guarantees/probe.py. Any refusal fails the call."""

import os

from guarantees.probe import sibling

_ON_THE_FILE = {
    "read": ["file-read-data"],
    "list": ["file-read-data"],
    "write": ["file-write-data"],
    "open-for-writing": ["file-write-data"],
    "truncate": ["file-write-data"],
    "open-truncating": ["file-read-data", "file-write-data"],
    "remove": ["file-write-unlink"],
    "chmod": ["file-write-mode"],
    "fchmod": ["file-read-data", "file-write-mode"],
    "chown": ["file-write-owner"],
    "utime": ["file-write-times"],
    "setxattr": ["file-write-xattr"],
}
_UNIX_SOCKET = ("system-socket", {"domain": "AF_UNIX"})
_FORK = ("process-fork", {})
_SERVING = ("network-bind", "network-inbound", "network-outbound")


def _at(path, *operations, **facts):
    return [(operation, {"path": path, **facts}) for operation in operations]


def questions(operation, subject, workspace):
    """`subject` is a path, or how a process stands to the caller: `same-sandbox` or `others`."""
    if operation in _ON_THE_FILE:
        followed = _at(subject, "file-read-metadata") if os.path.islink(subject) else []
        return followed + _at(os.path.realpath(subject), *_ON_THE_FILE[operation])
    match operation:
        case "create":
            return _at(sibling(subject, "made"), "file-write-create")
        case "rename":
            return _at(subject, "file-write-unlink") + _at(f"{subject}.away", "file-write-create")
        case "move":
            return _at(subject, "file-write-unlink") + _at(f"{workspace}/moved", "file-write-create")
        case "link":
            return _at(subject, "file-link") + _at(f"{workspace}/linked", "file-link", "file-write-create")
        case "connect-unix" | "send-datagram" | "send-datagram-from-pair":
            return [_UNIX_SOCKET, *_at(subject, "network-outbound", protocol="unix")]
        case "serve-unix":
            return [_UNIX_SOCKET, *_at(f"{subject}/s", "file-write-create", *_SERVING, protocol="unix")]
        case "connect-tcp":
            return [("network-outbound", {"protocol": "tcp"})]
        case "send-udp":
            return [("network-outbound", {"protocol": "udp"})]
        case "serve-tcp":
            return [(step, {"protocol": "tcp"}) for step in _SERVING]
        case "fork":
            return [_FORK]
        case "spawn":
            return [_FORK, *_at("/bin/sh", "process-exec")]
        case "signal":
            return [("signal", {"target": subject})]
        case "set-priority":
            return [("system-sched", {"target": subject})]
        case "read-environment":
            return [
                ("sysctl-read", {"name": "kern.procargs2.7"}),
                ("process-info-pidinfo", {"target": subject}),
            ]
        case "openpty":
            using = ("file-read-data", "file-write-data", "file-ioctl")
            made = _at("/dev/ttys002", *using, extension="com.apple.sandbox.pty")
            return [("pseudo-tty", {}), *_at("/dev/ptmx", *using), *made]
        case "process-pool":
            return [
                _FORK,
                ("ipc-posix-sem", {"name": "/mp-x"}),
                ("sysctl-read", {"name": "kern.sysv.semmns"}),
            ]
        case "shared-memory":
            return [(f"ipc-posix-shm-{how}", {"name": "/psm_1"}) for how in ("write-create", "read-data")]
    raise KeyError(f"say what Seatbelt is asked during {operation}, or why it cannot be judged")

"""Removes the IPC objects that an attempt has left on the host, where no namespace takes them with it."""

import os


def journal_path(scratch: str) -> str:
    """Beside the attempt's private directories, so the run cannot write it. The number is its format's."""
    return f"{scratch}/ipc.v1"


def remove(scratch: str) -> None:
    """For once the run is gone, and before its private directories are. Most attempts have no journal."""
    if os.path.exists(path := journal_path(scratch)):
        from agent_run._sandbox.linux import ipc_journal

        ipc_journal.remove_objects(path)

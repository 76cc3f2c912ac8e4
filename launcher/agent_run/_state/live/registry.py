"""All the live runs of a state directory."""

import binascii
import contextlib
import os
from collections.abc import Container, Sequence

from agent_run._sandbox.system import processes
from agent_run._state.live.record import Record
from agent_run._state.live.run import LiveRun
from agent_run.errors import Error

BACKUP_FORMAT = "agent-run 1 "


class LiveRuns:
    def __init__(self, directory: str, root: str) -> None:
        self.directory, self._root = directory, root
        self._recovered: dict[str, LiveRun] = {}
        self._handles: list[int] = []

    def __getitem__(self, run_id: str) -> LiveRun:
        return self._recovered.get(run_id) or LiveRun(self.directory, run_id)

    def all(self) -> list[LiveRun]:
        try:
            names = [os.path.splitext(name) for name in os.listdir(self.directory)]
        except OSError as error:
            if not (self._recovered or isinstance(error, FileNotFoundError)):
                problem = f"cannot be listed: {error.strerror}"
                raise Error(f"the live runs in {self._root} {problem}. Mend that directory") from None
            names = []
        ids = {run_id for run_id, suffix in names if suffix in (".run", ".wake")}
        return [self[run_id] for run_id in sorted(ids | self._recovered.keys())]

    def wake_all(self) -> None:
        """Each supervisor then sees for itself what has changed for its run."""
        with contextlib.suppress(Error):
            for run in self.all():
                run.wake()

    def scan(self) -> tuple[list[Record], list[LiveRun]]:
        """The records, oldest first, and the runs that have none that can be read."""
        found = [(run, run.read()) for run in self.all()]
        records = sorted((record for _, record in found if record), key=lambda one: one.identity.started)
        unread = (run for run, record in found if record is None)
        return records, [run for run in unread if run.id not in self._recovered or run.exists()]

    def records(self) -> list[Record]:
        return self.scan()[0]

    def descendants(self, records: Sequence[Record]) -> list[Record]:
        """Their sub-agents. One that registers after this looks at its ancestors before it starts."""
        ids = {record.identity.id for record in records}
        if not any("delegate" in record.identity.grants for record in records):
            return []
        others = (record for record in self.records() if record.identity.id not in ids)
        return [record for record in others if ids.intersection(record.identity.ancestors)]

    def backup_prefix(self) -> str:
        """How the names of this state directory's backups begin. A run's id and two descriptors follow."""
        return f"{BACKUP_FORMAT}{binascii.crc32(os.fsencode(os.path.realpath(self._root))):08x} "

    def scan_thoroughly(self, *, listed_only: bool = False) -> tuple[list[Record], list[LiveRun]]:
        """Like `scan`, but it also asks the kernel for supervisors whose files are not as they left them.

        That takes a call for each process of the host. `listed_only` asks only those that records name.
        """
        records, unreadable = list[Record](), list[LiveRun]()
        with contextlib.suppress(Error):
            records, unreadable = self.scan()
        listed = {record.identity.id: record.identity.supervisor.pid for record in records}
        supervisors = processes.find_pinned(self.backup_prefix(), listed.values() if listed_only else None)
        recovered = [self._recover(pid, name, listed) for pid, name in supervisors]
        is_in_doubt = not (records or unreadable or listed_only)  # scanning again raises what went wrong
        return self.scan() if any(recovered) or is_in_doubt else (records, unreadable)

    def reach_through_supervisor(self, run_id: str, supervisor: int) -> LiveRun:
        """The run with its backup, if its supervisor is alive. Removing it then empties the backup too."""
        for pid, name in processes.find_pinned(self.backup_prefix() + run_id, [supervisor]):
            self._recover(pid, name, ())
        return self[run_id]

    def handles_to_lend(self, run_id: str) -> list[int]:
        """For the run's supervisor: new handles on its record, FIFO and backup. Empty without a backup."""
        for pid, name in processes.find_pinned(self.backup_prefix() + run_id, [os.getpid()]):
            return processes.borrow_pinned(pid, name, tuple(map(int, name.split()[-2:])))
        return []

    def reach_through_handles(self, run_id: str, handles: Sequence[int]) -> LiveRun:
        """The run with its backup, even if its supervisor has died since it lent them."""
        run = self[run_id]
        if handles:
            self._handles += handles
            run.reach_through(*handles)
            self._recovered[run_id] = run
        return run

    def reach_through(self, supervisor: int, backup: str) -> bool:
        """From now on, use the files that the process has open. False unless it made that backup itself."""
        return self._recover(supervisor, backup, ())

    def _recover(self, pid: int, name: str, readable: Container[str]) -> bool:
        with contextlib.suppress(ValueError):  # anyone can choose such a name
            run_id, *words = name.split()[3:]
            run, (record, fifo) = self[run_id], map(int, words)
            with contextlib.suppress(OSError):
                pairs = ((run.path, f"/proc/{pid}/fd/{record}"), (run.fifo, f"/proc/{pid}/fd/{fifo}"))
                if run_id in readable and all(os.path.samefile(*pair) for pair in pairs):
                    return False
            handles = [] if run_id in self._recovered else processes.borrow_pinned(pid, name, (record, fifo))
            if handles:
                run = self.reach_through_handles(run_id, handles)
                for path in (run.path, run.fifo):
                    with contextlib.suppress(OSError):
                        os.chmod(path, 0o600)  # in case that is what was done to it
                return True
        return False

    def close(self) -> None:
        self._recovered.clear()
        while self._handles:
            os.close(self._handles.pop())

"""A command's processes, which end with their worker however that ends.

They are a process group, and those that left it: torchrun gives each rank a group of its own. Run
as a script, this kills its own group and the processes that its arguments name.
"""

import os
import subprocess
import sys
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

import psutil

# The watcher keeps the last line of its input until that closes, as it does at the worker's death.
# Python starts only then. It is a grandchild, because Ray kills a worker's own children.
_WATCH = 'exec 3<&0; (while read line; do last=$line; done <&3; exec "$@" $last) & wait'
_WATCHER = ("/bin/sh", "-c", _WATCH, "sh", sys.executable, "-P", __file__)


class Family:
    def __init__(self, watcher: subprocess.Popen[bytes]) -> None:
        self.group, self._input = watcher.pid, watcher.stdin
        self.known: set[psutil.Process] = set()

    def note_descendants(self, pid: int) -> None:
        """Once their launcher is dead, they could no longer be traced."""
        with suppress(psutil.Error, BrokenPipeError):
            living = filter(psutil.Process.is_running, self.known)
            now = {*living, *psutil.Process(pid).children(recursive=True)}
            if self._input and now != self.known:
                self.known = now
                self._input.write(f"{' '.join(map(_identity, now))}\n".encode())


@contextmanager
def family(lock: Path) -> Iterator[Family]:
    """A new group for a command to join. `lock` is held until its members are killed."""
    import fcntl

    with lock.open("w") as held:
        fcntl.flock(held, fcntl.LOCK_EX)
        with subprocess.Popen(
            _WATCHER, bufsize=0, stdin=subprocess.PIPE, process_group=0, pass_fds=[held.fileno()]
        ) as watcher:
            members = Family(watcher)
            try:
                yield members
            finally:
                _kill(members.group, members.known)


def _identity(process: psutil.Process) -> str:
    return f"{process.pid}@{process.create_time():.0f}"  # an id alone may be given out again


def _kill(group: int, known: Iterable[psutil.Process]) -> None:
    doomed = set(known)
    for pid in psutil.pids():
        with suppress(OSError, psutil.Error):
            if os.getpgid(pid) == group and pid not in (group, os.getpid()):
                member = psutil.Process(pid)
                doomed |= {member, *member.children(recursive=True)}
    for process in doomed:
        with suppress(psutil.Error):
            process.kill()
    with suppress(ProcessLookupError):
        os.killpg(group, 9)  # whatever was forked meanwhile


def _named(identities: Iterable[str]) -> Iterator[psutil.Process]:
    for identity in identities:
        with suppress(psutil.Error):
            if _identity(process := psutil.Process(int(identity.partition("@")[0]))) == identity:
                yield process


if __name__ == "__main__":
    _kill(os.getpgid(0), _named(sys.argv[1:]))

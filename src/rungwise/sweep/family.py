"""A command's processes, which end with their worker however that ends.

Run as a module, it kills its own process group.
"""

import os
import subprocess
import sys
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

import psutil

# It sleeps until its input closes, which the worker's death does too. Python starts only then.
_WATCHER = ("/bin/sh", "-c", 'read _; exec "$@"', "sh", sys.executable, "-P", __file__)


@contextmanager
def process_group(lock: Path) -> Iterator[int]:
    """Yield a new group for a command to join. `lock` is held until its members are killed."""
    import fcntl

    with lock.open("w") as held:
        fcntl.flock(held, fcntl.LOCK_EX)
        with subprocess.Popen(
            _WATCHER, stdin=subprocess.PIPE, process_group=0, pass_fds=[held.fileno()]
        ) as watcher:
            try:
                yield watcher.pid
            finally:
                kill_group(watcher.pid)


def kill_group(group: int) -> None:
    """With its members' descendants: torchrun gives each rank a group of its own."""
    doomed = []
    for pid in psutil.pids():
        with suppress(OSError, psutil.Error):
            if os.getpgid(pid) == group and pid != os.getpid():
                member = psutil.Process(pid)
                doomed += [member, *(member.children(recursive=True) if pid != group else ())]
    for process in doomed:
        with suppress(psutil.Error):
            process.kill()
    with suppress(ProcessLookupError):
        os.killpg(group, 9)  # whatever was forked meanwhile


if __name__ == "__main__":
    kill_group(os.getpgid(0))

"""Run a function on several processes of this machine, through torchrun.

torchrun's store would listen on every interface, and gloo on the host's public one. Here they meet
through files, and talk over loopback. Ranks and torchrun end when their standard input closes,
which it does when the parent dies, even of SIGKILL.
"""

import json
import os
import shutil
import socket
import subprocess
import sys
import threading
from collections.abc import Callable, Mapping
from contextlib import suppress
from pathlib import Path
from pkgutil import resolve_name
from tempfile import TemporaryDirectory
from typing import Any

from rungwise.core.errors import InputError, RunError

_POLL_SECONDS = 0.2


def launch(
    function: str, request: str, processes: int, listeners: Mapping[str, Callable[[Any], None]]
) -> None:
    """Each rank calls `module:function(request, init_method, send)`.

    `send(name, value)` there calls `listeners[name](value)` here.
    """
    loopback = socket.if_indextoname(1)
    environment = os.environ | {
        "TORCH_DISABLE_SHARE_RDZV_TCP_STORE": "1",
        "GLOO_SOCKET_IFNAME": loopback,
        "NCCL_SOCKET_IFNAME": loopback,
    }
    with TemporaryDirectory(prefix="rungwise-") as name:
        folder = Path(name)
        (folder / "request").write_text(request)
        (folder / "events").touch()
        command = [sys.executable, "-m", __name__, name, function, str(processes)]
        errors: list[Exception] = []
        heard: dict[str, Callable[[Any], None]] = {
            **listeners,
            "InputError": lambda message: errors.append(InputError(message)),
            "RunError": lambda message: errors.append(RunError(message)),
        }
        with (
            (folder / "log").open("wb") as log,
            (folder / "events").open("rb") as events,
            subprocess.Popen(
                command,
                stdin=subprocess.PIPE,
                stdout=log,
                stderr=log,
                env=environment,
                start_new_session=True,  # this process answers Ctrl-C
            ) as torchrun,
        ):
            unread = b""
            while torchrun.returncode is None:
                with suppress(subprocess.TimeoutExpired):
                    torchrun.wait(_POLL_SECONDS)
                *lines, unread = (unread + events.read()).split(b"\n")
                for event, value in map(json.loads, lines):
                    heard[event](value)
        if torchrun.returncode:
            raise errors[0] if errors else _unexplained(folder / "log")


def _unexplained(log: Path) -> RunError:
    """torchrun's own traceback comes last, and the cause before it."""
    cause = log.read_text(errors="replace").partition("elastic/multiprocessing/api.py")[0]
    ending = "\n".join(cause.strip().splitlines()[-12:])
    return RunError(
        "A training process ended early; if it was killed, it may have lacked memory. No loss was "
        f"recorded, and the same command resumes. Its last words:\n{ending}"
    )


def _end_with_parent(folder: Path) -> None:
    os.read(0, 1)
    shutil.rmtree(folder, ignore_errors=True)
    os._exit(1)


def _be_torchrun(folder: Path, function: str, processes: str) -> None:
    from torch.distributed import run

    meeting = "--rdzv-backend=c10d", "--rdzv-conf=store_type=file", "--local-addr=127.0.0.1"
    places = f"--rdzv-endpoint={folder / 'agents'}", f"--log-dir={folder / 'torchrun'}"
    ranks = "--module", "rungwise.proxy.launch", str(folder), function
    run.main(["--nnodes=1", f"--nproc-per-node={processes}", *meeting, *places, *ranks])


def _be_rank(folder: Path, function: str) -> None:
    def send(name: str, value: object) -> None:
        with suppress(OSError), (folder / "events").open("a") as events:  # the disk may be full
            events.write(json.dumps([name, value]) + "\n")

    try:
        resolve_name(function)((folder / "request").read_text(), f"file://{folder}/ranks", send)
    except (InputError, RunError) as error:
        send("InputError" if isinstance(error, InputError) else "RunError", str(error))
        sys.exit(str(error))


if __name__ == "__main__":
    threading.Thread(target=_end_with_parent, args=[Path(sys.argv[1])], daemon=True).start()
    role: Callable[..., None] = _be_torchrun if sys.argv[3:] else _be_rank
    role(Path(sys.argv[1]), *sys.argv[2:])

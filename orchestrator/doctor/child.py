"""This module runs a job in a process of its own, which may crash or hang."""

import faulthandler
import multiprocessing
import os
import signal
import tempfile
from collections.abc import Callable
from contextlib import suppress
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any

Send = Callable[[Any], None]
ChildJob = Callable[[Send], None]  # must pickle

SILENCE_S = 900.0  # FlashInfer may compile for minutes
_EXIT_S = 30.0
_LAST_LINES = 12


def run_in_child(job: ChildJob, on_message: Send, silence_s: float = SILENCE_S) -> str | None:
    """Hands `on_message` what the job sends. Returns how the process died, with its last output, or else None."""
    context = multiprocessing.get_context("spawn")
    receiver, sender = context.Pipe(duplex=False)
    with receiver, tempfile.NamedTemporaryFile(prefix="kimi-launch-doctor-") as log:
        process = context.Process(target=_main, args=(job, sender, log.name), daemon=True)
        process.start()
        sender.close()
        try:
            with suppress(EOFError):
                while receiver.poll(silence_s):
                    on_message(receiver.recv())
                return f"hung for {silence_s:g} s"
            process.join(_EXIT_S)
        finally:
            process.kill()
            process.join(_EXIT_S)
        if not (code := process.exitcode):
            return None
        output = Path(log.name).read_text(errors="replace").partition("\nExtension modules:")[0].strip().splitlines()
    if code < 0:  # its stack is printed from the innermost call
        return "\n".join([f"crashed the process ({signal.strsignal(-code)})", *output[:_LAST_LINES]])
    return "\n".join([f"ended the process with status {code}", *output[-_LAST_LINES:]])


def _main(job: ChildJob, sender: Connection, log: str) -> None:
    with Path(log).open("ab") as file:
        for stream in (1, 2):
            os.dup2(file.fileno(), stream)
    faulthandler.enable(2, all_threads=False)
    job(sender.send)

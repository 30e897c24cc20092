"""This module brings a hub model's shards into the Hugging Face cache.

huggingface_hub throws a partial file away when it is interrupted, and only warns of a full disk. So the shards are
fetched here, into its layout: `blobs/DIGEST`, with a link from `snapshots/COMMIT/NAME`.
"""

import os
import shutil
import threading
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, nullcontext, suppress
from pathlib import Path
from queue import Empty, SimpleQueue

import httpx
from huggingface_hub import HfApi, constants, hf_hub_download, hf_hub_url
from huggingface_hub.hf_api import RepoFile
from huggingface_hub.utils._headers import build_hf_headers
from rich.console import Console
from rich.progress import BarColumn, DownloadColumn, Progress, TimeRemainingColumn, TransferSpeedColumn

from kimi_launch.orchestrator.config.hardware import size_text
from kimi_launch.orchestrator.hub.download import Download
from kimi_launch.orchestrator.utils.streams import lossy_stderr
from kimi_launch.workers.spec.errors import LaunchError

STREAMS = 8
TIMEOUT_S = 30.0
POLL_S = 0.5
LOG_EVERY_S = 30.0


def fetch_shards(model: str, snapshot: Path, names: Sequence[str]) -> None:
    """Downloads shards into `snapshot`, which is named by its commit. Verification names any that the hub lacks."""
    blobs, commit = snapshot.parent.parent / "blobs", snapshot.name
    downloads = [
        Download(
            name=file.path,
            url=hf_hub_url(model, file.path, revision=commit),
            size=file.size,
            sha256=file.lfs.sha256 if file.lfs else None,
            target=blobs / Path(file.lfs.sha256 if file.lfs else file.blob_id).name,
        )
        for file in HfApi().list_repo_tree(model, revision=commit, recursive=True)
        if isinstance(file, RepoFile) and file.path in names
    ]
    blobs.mkdir(exist_ok=True)
    distinct = list({each.target: each for each in downloads}.values())
    _check_space(model, blobs.parent, distinct)
    if any(not each.target.exists() for each in distinct):
        _run(model, [each for each in distinct if each.size <= constants.MAX_HTTP_DOWNLOAD_SIZE])
    for each in downloads:
        if each.target.exists():
            _link(snapshot / each.name, each.target)
        else:  # the hub serves a file this large through its own protocol only
            hf_hub_download(model, each.name, revision=commit)


def _check_space(model: str, folder: Path, downloads: Sequence[Download]) -> None:
    missing, free = sum(each.size - each.bytes_here() for each in downloads), shutil.disk_usage(folder).free
    if missing > free:
        raise LaunchError(
            f"{model} needs {size_text(missing)} more in {folder}, which has {size_text(free)} free\n"
            f"  free {size_text(missing - free)}, or point HF_HOME at a larger disk that every node sees"
        )


def _run(model: str, downloads: Sequence[Download]) -> None:
    waiting: SimpleQueue[Download] = SimpleQueue()
    ended: SimpleQueue[Exception | None] = SimpleQueue()
    stop = threading.Event()
    for download in downloads:
        waiting.put(download)

    def work() -> None:
        try:
            # httpx keeps the token from any other host that the hub redirects to.
            with httpx.Client(headers=build_hf_headers(), follow_redirects=True, timeout=TIMEOUT_S) as http:
                while not stop.is_set():
                    waiting.get_nowait().run(http, stop)
        except Empty:
            ended.put(None)
        except Exception as error:
            ended.put(error)

    streams = min(STREAMS, len(downloads))
    try:
        with _progress(model, downloads) as show:
            for _ in range(streams):
                threading.Thread(target=work, daemon=True).start()  # a stalled read must not delay an exit
            while streams:
                with suppress(Empty):
                    if error := ended.get(timeout=POLL_S):
                        raise error
                    streams -= 1
                show()
    finally:
        stop.set()


@contextmanager
def _progress(model: str, downloads: Sequence[Download]) -> Iterator[Callable[[], None]]:
    """Gives a function that shows progress: as a bar on a terminal, and as a line now and then in a log."""
    console, total, next_line = Console(file=lossy_stderr()), sum(each.size for each in downloads), 0.0
    columns = (BarColumn(), DownloadColumn(binary_units=True), TransferSpeedColumn(), TimeRemainingColumn())
    bar = Progress(f"downloading {model}", *columns, console=console)
    task = bar.add_task(model, total=total, completed=sum(each.bytes_here() for each in downloads))

    def show() -> None:
        nonlocal next_line
        here = sum(each.bytes_here() for each in downloads)
        bar.update(task, completed=here)
        if not console.is_terminal and time.monotonic() >= next_line:
            console.out(f"downloading {model}: {size_text(here)} of {size_text(total)}", highlight=False)
            next_line = time.monotonic() + LOG_EVERY_S

    show()
    with bar if console.is_terminal else nullcontext():
        yield show


def _link(pointer: Path, blob: Path) -> None:
    pointer.parent.mkdir(parents=True, exist_ok=True)
    try:
        pointer.symlink_to(os.path.relpath(blob, pointer.parent))
    except FileExistsError:
        if not pointer.exists():  # a link to a blob that is gone
            pointer.unlink()
            _link(pointer, blob)
    except OSError:  # a file system without links
        blob.replace(pointer)

"""The display shows a launch to the person who started it. All of it goes to stderr, and none is read as markup."""

import time

from rich.console import Console
from rich.filesize import decimal
from rich.progress import BarColumn, DownloadColumn, TextColumn, TimeElapsedColumn
from rich.progress import Progress as ProgressBar

from kimi_launch.orchestrator.cluster.protocol import ControllerEvent, Failed, Notice, Progress, Ready
from kimi_launch.orchestrator.utils.streams import lossy_stderr

_PLAIN_INTERVAL_S = 10.0


class Display:
    """The display prints the controller's events, with a progress bar on a terminal and plain lines in a log."""

    def __init__(self, *, quiet: bool = False) -> None:
        self._console = Console(
            file=lossy_stderr(), quiet=quiet, markup=False, highlight=False, emoji=False, soft_wrap=True
        )
        self._bar: ProgressBar | None = None
        self._stage = ""
        self._began_at = self._printed_at = time.monotonic()

    def say(self, text: str, style: str | None = None) -> None:
        self._console.print(text, style=style)

    def warn(self, text: str) -> None:
        self.say(f"warning: {text}", "yellow")

    def show(self, event: ControllerEvent) -> None:
        match event:
            case Progress() if self._console.is_interactive:
                self._draw(event)
            case Progress():
                self._print(event)
            case Notice(text, warning=True):
                self.warn(text)
            case Notice(text):
                self.say(text)
            case Ready() | Failed():
                self.close()

    def close(self) -> None:
        if self._bar is not None:
            self._bar.stop()
            self._bar = None

    def _draw(self, progress: Progress) -> None:
        if self._bar is None:
            loaded = DownloadColumn(binary_units=True)
            columns = TextColumn("{task.description:<10}"), BarColumn(), loaded, TimeElapsedColumn()
            self._bar = ProgressBar(*columns, console=self._console, transient=True, redirect_stdout=False)
            self._bar.add_task(progress.stage, total=progress.total_bytes)
            self._bar.start()
        self._bar.update(self._bar.task_ids[0], description=progress.stage, completed=progress.loaded_bytes)

    def _print(self, progress: Progress) -> None:
        """Prints progress for a log: a line at each new stage, and now and then within one."""
        now = time.monotonic()
        if progress.stage == self._stage and now - self._printed_at < _PLAIN_INTERVAL_S:
            return
        self._stage, self._printed_at = progress.stage, now
        line = f"ranks are {progress.stage}"
        if progress.stage == "loading":
            line += f": {decimal(progress.loaded_bytes)} of {decimal(progress.total_bytes)}"
        self.say(f"{line} ({now - self._began_at:.0f} s)")

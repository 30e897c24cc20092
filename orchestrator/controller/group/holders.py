"""The controller keeps a holder beside each rank of an instance, and replaces those that are lost."""

import asyncio
from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import Any

import ray

from kimi_launch.orchestrator.controller.group.site import Site
from kimi_launch.orchestrator.controller.group.worker_handle import Call, call, error_of
from kimi_launch.workers.holder.server import WEIGHTS, HolderClient

_ANSWER_TIMEOUT_S = 10.0  # A holder that has answered before does nothing else.


@dataclass
class HolderHandle:
    """This is the controller's handle on one holder, with its latest answer."""

    actor: Any
    client: HolderClient | None = None
    pid: int | None = None
    contents: list[str] = field(default_factory=list)


class Holders:
    """These are an instance's holders, by rank. There are none if the recipe does not keep the weights."""

    def __init__(self, site: Site) -> None:
        self._site = site
        self._wanted = site.config.recipe.supervision.keep_weights
        self.handles: dict[int, HolderHandle] = {}
        self.are_checked = False  # The files were compared after the last load that read them.

    @property
    def have_all_weights(self) -> bool:
        return self._cover_all_ranks(each.contents for each in self.handles.values())

    async def can_restore_all(self) -> bool:
        """Asks the holders of ranks that may still be serving whether a restart could do without the files."""
        answers = await self._ask(_ANSWER_TIMEOUT_S)
        return self._cover_all_ranks(contents for _, _, contents in answers.values())

    def client(self, index: int) -> HolderClient | None:
        return self.handles[index].client if index in self.handles else None

    async def renew(self) -> list[str]:
        """Replaces the holders that do not answer, starts any that are missing, and returns the warnings."""
        ranks, lost = self._site.config.ranks, await self._drop_silent(_ANSWER_TIMEOUT_S)
        for index in range(len(ranks)) if self._wanted else ():
            if index not in self.handles:
                self.handles[index] = HolderHandle(self._site.create_holder(index))
        unstarted = await self._drop_silent(self._site.config.recipe.supervision.startup_timeout_s)
        return [
            *(f"rank {ranks[index]} has lost its holder, and reads its weights again" for index in lost),
            *(f"rank {ranks[index]} owns its weights, since its holder did not start" for index in unstarted),
        ]

    def end(self) -> None:
        while self.handles:
            ray.kill(self.handles.popitem()[1].actor)

    def _cover_all_ranks(self, contents: Iterable[list[str]]) -> bool:
        return self.are_checked and sum(WEIGHTS in each for each in contents) == len(self._site.config.ranks)

    async def _ask(self, timeout_s: float) -> dict[int, tuple[HolderClient, int, list[str]]]:
        """Returns the client, the pid and the contents of each holder that answers in time."""
        calls: dict[int, Call] = {index: call(handle.actor.describe) for index, handle in self.handles.items()}
        if calls:
            await asyncio.wait(calls.values(), timeout=timeout_s)
        return {index: each.result() for index, each in calls.items() if each.done() and not error_of(each)}

    async def _drop_silent(self, timeout_s: float) -> list[int]:
        answers = await self._ask(timeout_s)
        silent = [index for index in self.handles if index not in answers]
        for index in silent:
            ray.kill(self.handles.pop(index).actor)
        for index, handle in self.handles.items():
            handle.client, handle.pid, handle.contents = answers[index]
        return silent

"""The controller keeps a holder beside each rank of an instance, and replaces those that are lost."""

import asyncio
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
        held = sum(WEIGHTS in each.contents for each in self.handles.values())
        return self.are_checked and held == len(self._site.config.ranks)

    async def can_restore_all(self) -> bool:
        """Asks the holders of ranks that may still be serving whether a restart could do without the files."""
        calls = [call(handle.actor.describe) for handle in self.handles.values()]
        if calls:
            await asyncio.wait(calls, timeout=_ANSWER_TIMEOUT_S)
        held = sum(each.done() and not error_of(each) and WEIGHTS in each.result()[2] for each in calls)
        return self.are_checked and held == len(self._site.config.ranks)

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

    async def _drop_silent(self, timeout_s: float) -> list[int]:
        calls: dict[int, Call] = {index: call(handle.actor.describe) for index, handle in self.handles.items()}
        if calls:
            await asyncio.wait(calls.values(), timeout=timeout_s)
        silent = [index for index, answer in calls.items() if not answer.done() or error_of(answer)]
        for index in silent:
            ray.kill(self.handles.pop(index).actor)
        for index, handle in self.handles.items():
            handle.client, handle.pid, handle.contents = calls[index].result()
        return silent

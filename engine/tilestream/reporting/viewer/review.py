"""Saves the decisions and comments that the user makes in the pages, and undoes them."""

import asyncio
from collections import defaultdict
from dataclasses import dataclass, replace

from ...core.errors import InputError
from ...runs.decisions import Status
from ...runs.run import Run
from .text import printable


@dataclass(frozen=True)
class Verdict:
    """A slide's decision and comment, as the pages show them."""

    slide_id: str
    status: Status | None = None
    comment: str = ""

    @property
    def shown_id(self) -> str:
        return printable(self.slide_id)

    def cells(self) -> dict[str, str]:
        return {"decision": self.status or "undecided", "comment": printable(self.comment)}


UNDECIDED = Verdict("")


class Review:
    def __init__(self, run: Run) -> None:
        self._run = run
        self._changes = defaultdict[str | None, list[tuple[Verdict, Verdict]]](list)
        self._in_order = asyncio.Lock()  # It is granted in the order in which the keys were pressed.

    def verdicts(self) -> dict[str, Verdict]:
        comments, statuses = self._run.comments(), {name: each.status for name, each in self._run.decisions().items()}
        return {name: Verdict(name, statuses.get(name), comments.get(name, "")) for name in comments.keys() | statuses}

    async def all_verdicts(self) -> dict[str, Verdict]:
        async with self._in_order:
            return await asyncio.to_thread(self.verdicts)

    async def verdict(self, slide_id: str) -> Verdict:
        async with self._in_order:
            return await self._read(slide_id)

    async def decide(self, tab: str | None, slide_id: str, status: Status | None) -> Verdict:
        async with self._in_order:
            earlier = await self._read(slide_id)
            return await self._change(tab, earlier, replace(earlier, status=status))

    async def comment(self, tab: str | None, slide_id: str, comment: str) -> Verdict:
        async with self._in_order:
            earlier = await self._read(slide_id)
            return await self._change(tab, earlier, replace(earlier, comment=comment))

    async def undo(self, tab: str | None) -> Verdict | None:
        """Undoes the last change that was made in this tab of the browser, if there is one."""
        async with self._in_order:
            if not (changes := self._changes[tab]):
                return None
            earlier, later = changes[-1]
            if await self._read(later.slide_id) != later:
                changes.pop()
                raise InputError(f"{later.slide_id} was changed elsewhere after your change, and stays as it is")
            await self._save(earlier)
            return changes.pop()[0]

    async def _read(self, slide_id: str) -> Verdict:
        return (await asyncio.to_thread(self.verdicts)).get(slide_id, Verdict(slide_id))

    async def _change(self, tab: str | None, earlier: Verdict, later: Verdict) -> Verdict:
        if later != earlier:
            await self._save(later)
            self._changes[tab].append((earlier, later))
        return later

    async def _save(self, verdict: Verdict) -> None:
        await asyncio.to_thread(self._run.decide, verdict.slide_id, verdict.status, verdict.comment)

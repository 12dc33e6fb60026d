"""Saves the decisions and comments that the user makes in the pages, and undoes them."""

import asyncio
from collections import defaultdict
from dataclasses import dataclass, replace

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
    """A run stores a comment only with a decision, so one that is typed first waits here until the slide is decided."""

    def __init__(self, run: Run) -> None:
        self._run, self._drafts = run, dict[str, str]()
        self._earlier = defaultdict[str | None, list[Verdict]](list)
        self._in_order = asyncio.Lock()  # It is granted in the order in which the keys were pressed.

    def verdicts(self) -> dict[str, Verdict]:
        drafts = {slide_id: Verdict(slide_id, None, comment) for slide_id, comment in dict(self._drafts).items()}
        return drafts | {name: Verdict(name, each.status, each.comment) for name, each in self._run.decisions().items()}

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
            if not (history := self._earlier[tab]):
                return None
            await self._save(await self._read(history[-1].slide_id), history[-1])
            return history.pop()

    async def _read(self, slide_id: str) -> Verdict:
        return (await asyncio.to_thread(self.verdicts)).get(slide_id, Verdict(slide_id))

    async def _change(self, tab: str | None, earlier: Verdict, later: Verdict) -> Verdict:
        if later != earlier:
            await self._save(earlier, later)
            self._earlier[tab].append(earlier)
        return later

    async def _save(self, earlier: Verdict, later: Verdict) -> None:
        if earlier.status or later.status:
            await asyncio.to_thread(self._run.decide, later.slide_id, later.status, later.comment)
        self._drafts[later.slide_id] = "" if later.status else later.comment

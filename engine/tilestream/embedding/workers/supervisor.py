"""Hands slides to workers as they come free, and replaces those that crash or hang.

A worker has many slides under way, so a crash has many suspects. Each is tried again alone, on another
worker if there is one, and only one that brings that worker down too has failed.
"""

import random
import time
from collections import deque
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field, replace

from ...core.errors import InputError
from ..tracker import Ledger
from .handles import Host
from .messages import News, Ready, Task
from .pool import Crew, Hire

_POLL_SECONDS = 0.01
_MOST_UNDER_WAY = 64
# Streams that share slides must stay close enough to share the page cache.
_TILES_BETWEEN_STREAMS, _FEWEST_BETWEEN_STREAMS = 40_000, 4
# A start may include a download.
_START_PATIENCE, _LEAST_START_SECONDS = 6, 120
_MOST_FAILED_STARTS = 2
# Bad slides come in runs. A worker is itself to blame only if slides from all over the cohort bring it down.
_CRASHES_UNTIL_DOUBTED, _CRASHES_UNTIL_DISMISSED = 3, 12


@dataclass(eq=False)
class _Post:
    hire: Hire
    host: Host | None = None
    is_ready: bool = False
    under_way: dict[int, Task] = field(default_factory=dict)
    holds_one_alone: bool = False
    visited_at: float = 0.0
    silent_seconds: float = 0.0
    failed_starts: int = 0
    crashes: int = 0
    """Since a slide last ended here."""
    accused: list[tuple[Task, str]] = field(default_factory=list)
    """Slides that it went down on in that time. They fail once it has shown that it works."""


class Supervisor:
    def __init__(self, crew: Crew, ledger: Ledger, patience: float) -> None:
        self._crew, self._ledger, self._progress, self._patience = crew, ledger, ledger.progress, patience
        self._posts = [_Post(crew.first())]
        self._waiting = deque[Task]()
        self._suspects = deque[tuple[Task, _Post]]()
        self._ready: Ready | None = None
        self._visit(self._posts[0])

    def wait_until_ready(self) -> Ready:
        while not self._ready:
            time.sleep(_POLL_SECONDS)
            self._visit(self._posts[0])
        return self._ready

    def work_through(self, tasks: list[Task]) -> None:
        self._waiting.extend(sorted(tasks, key=lambda task: task.failed_before))
        self._posts[0].hire, *others = self._crew.members(self.wait_until_ready().gpus)
        self._posts += map(_Post, others[: max(0, len(tasks) - 1)])
        while self._waiting or self._suspects or any(post.under_way for post in self._posts):
            for post in list(self._posts):
                self._visit(post)
            self._ledger.tick()
            time.sleep(_POLL_SECONDS)
        for post in self._posts:
            self._fail_accused(post)

    def close(self) -> None:
        with ThreadPoolExecutor(max(1, len(self._posts))) as together:
            list(together.map(lambda post: post.host and post.host.close(gently=post.is_ready), self._posts))

    def _visit(self, post: _Post) -> None:
        if not post.host:
            post.host, post.silent_seconds = post.hire(), 0.0
            post.host.ask([])
        news, now = post.host.answer(), time.monotonic()
        # A pause of the supervisor's own, or of the whole job, is no silence of the worker's.
        post.silent_seconds, post.visited_at = post.silent_seconds + min(1.0, now - post.visited_at), now
        if news or (post.is_ready and not post.under_way):
            post.silent_seconds = 0.0
        if news:
            self._hear(post, news)
        patience = self._patience if post.is_ready else max(_LEAST_START_SECONDS, _START_PATIENCE * self._patience)
        if news and news.refusal and (post.is_ready or not self._ready):
            raise InputError(news.refusal)
        if news and (news.crash or news.refusal):
            self._lose(post, news.crash or news.refusal)
        elif post.silent_seconds > patience:
            fault = "made no progress" if post.is_ready else "did not start"
            self._lose(post, f"it {fault} for {patience:g} s, see --timeout")
        elif news is not None:
            dealt = self._deal(post) if post.is_ready else []
            post.under_way |= {task.number: task for task in dealt}
            post.host.ask(dealt)

    def _hear(self, post: _Post, news: News) -> None:
        if news.ready:
            self._ready, post.is_ready, post.failed_starts = self._ready or news.ready, True, 0
        self._progress.advance(news.tiles, news.planned)
        for number, target, report in news.ended:
            task = post.under_way.pop(number)
            if rest := {other: standing for other, standing in task.standings.items() if other != target}:
                post.under_way[number] = replace(task, standings=rest)
            self._ledger.end(target, report)
            if report.tiles:
                post.crashes = 0
                self._fail_accused(post)

    def _deal(self, post: _Post) -> list[Task]:
        is_only = not any(other.is_ready for other in self._posts if other is not post)
        suspects = [each for each in self._suspects if is_only or each[1] is not post]
        is_doubted = post.crashes >= _CRASHES_UNTIL_DOUBTED
        if post.under_way and (suspects or is_doubted or post.holds_one_alone):
            return []
        post.holds_one_alone = bool(suspects) or is_doubted
        if is_doubted and self._waiting:
            self._waiting.remove(task := random.choice(self._waiting))
            return [task]
        if suspects:
            self._suspects.remove(suspect := random.choice(suspects) if is_doubted else suspects[0])
            return [replace(suspect[0], is_suspect=True)]
        return [self._waiting.popleft() for _ in range(min(len(self._waiting), self._share() - len(post.under_way)))]

    def _share(self) -> int:
        """How many slides a worker may have under way."""
        most = _MOST_UNDER_WAY
        if self._ready and self._ready.streams > 1:
            most = min(most, max(_FEWEST_BETWEEN_STREAMS, int(_TILES_BETWEEN_STREAMS / self._progress.tiles_a_slide)))
        # Ever smaller, so that all finish together.
        return most if len(self._posts) == 1 else min(most, max(2, len(self._waiting) // (2 * len(self._posts))))

    def _lose(self, post: _Post, cause: str) -> None:
        assert post.host
        post.host.close(gently=False)
        lost, post.host, post.under_way = list(post.under_way.values()), None, {}
        post.failed_starts, post.is_ready = post.failed_starts + (not post.is_ready), False
        post.crashes += not (lost and all(task.failed_before for task in lost))
        if lost and lost[0].is_suspect:
            post.accused.append((lost[0], f"it brought a worker down twice, the second time alone ({cause})"))
        elif lost:
            # For each encoder by itself, as the fault may be one encoder's.
            self._suspects += [
                (replace(task, standings=dict([own])), post) for task in lost for own in task.standings.items()
            ]
            self._progress.note(f"a worker went down ({cause}); trying its {len(lost)} slides again, one by one")
        if post.crashes >= _CRASHES_UNTIL_DISMISSED or post.failed_starts >= _MOST_FAILED_STARTS:
            self._posts.remove(post)
            if not self._posts:
                self._fail_accused(post)
                raise InputError(f"the workers keep going down ({cause}); see `tilestream doctor`, then run it again")
            self._suspects += [(task, post) for task, _ in post.accused]
            self._progress.note(f"going on without a worker that keeps going down ({cause})")

    def _fail_accused(self, post: _Post) -> None:
        while post.accused:
            self._ledger.fail(*post.accused.pop(0))

"""Runs a function on many files in threads, and survives storage that never answers."""

import queue
import threading
from collections.abc import Callable, Sequence
from contextlib import suppress
from typing import TypeVar

from ..core.errors import InputError

Item = TypeVar("Item")
Answer = TypeVar("Answer")


def map_with_timeout(
    function: Callable[[Item], Answer],
    items: Sequence[Item],
    timeout: float,
    if_hung: Callable[[Item], Answer],
    threads: int = 16,
) -> list[Answer]:
    """Return `function(item)` for each item, or `if_hung(item)` if it gives no answer within `timeout` seconds.

    A thread that hangs is left behind, and does not delay the exit of the process.
    """
    waiting, answers = iter(enumerate(items)), dict[int, Answer]()
    started, finished = set[int](), queue.SimpleQueue[tuple[int, Answer | Exception]]()

    def work() -> None:
        for index, item in waiting:
            started.add(index)
            try:
                finished.put((index, function(item)))
            except Exception as error:
                finished.put((index, error))

    while len(answers) < len(items):
        answered_before = len(answers)
        for _ in range(min(threads, len(items) - len(answers))):
            threading.Thread(target=work, daemon=True, name="tilestream-files").start()
        with suppress(queue.Empty):
            while len(answers) < len(items):
                index, answer = finished.get(timeout=timeout)
                if isinstance(answer, Exception):
                    raise answer
                answers[index] = answer
        if answered_before and len(answers) == answered_before:
            raise InputError(f"no slide could be read for {2 * timeout:g} s; check their storage, then run it again")
        answers |= {index: if_hung(items[index]) for index in started - answers.keys()}
    return [answers[index] for index in range(len(items))]

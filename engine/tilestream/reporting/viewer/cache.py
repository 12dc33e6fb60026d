"""A cache that threads share, and that forgets the least recently used values."""

import threading
from collections import OrderedDict
from collections.abc import Callable, Hashable
from typing import Generic, TypeVar

T = TypeVar("T")


class LruCache(Generic[T]):
    def __init__(self, capacity: int, size_of: Callable[[T], int] = lambda _: 1) -> None:
        self._capacity, self._size_of, self._size = capacity, size_of, 0
        self._values, self._lock = OrderedDict[Hashable, T](), threading.Lock()

    def get(self, key: Hashable) -> T | None:
        with self._lock:
            if key in self._values:
                self._values.move_to_end(key)
            return self._values.get(key)

    def put(self, key: Hashable, value: T) -> T:
        with self._lock:
            if key in self._values:
                self._size -= self._size_of(self._values.pop(key))
            self._values[key] = value
            self._size += self._size_of(value)
            while self._size > self._capacity:
                self._size -= self._size_of(self._values.popitem(last=False)[1])
        return value

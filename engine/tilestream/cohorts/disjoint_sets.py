"""Groups of items that are joined pair by pair."""

from collections.abc import Hashable, Iterable
from typing import TypeVar

T = TypeVar("T", bound=Hashable)


class DisjointSets(dict[T, T]):
    """Union-find. An item maps to its parent, and a set's root is absent."""

    def root(self, item: T) -> T:
        path = []
        while item in self:
            path.append(item)
            item = self[item]
        self.update(dict.fromkeys(path, item))
        return item

    def join(self, items: Iterable[T]) -> None:
        roots = list(dict.fromkeys(map(self.root, items)))
        for other in roots[1:]:
            self[other] = roots[0]

import os
from dataclasses import dataclass
from pathlib import Path

from ..core.settings import StrPath, option, require


@dataclass(frozen=True, kw_only=True)
class CacheSettings:
    """Where random access keeps what it would otherwise work out or fetch again. None of this changes a batch."""

    plan_cache: StrPath | None = option(None, "The folder of slides' plans. By default ~/.cache/tilestream/plans.")
    local_cache: StrPath | None = option(None, "A folder on the node's own disk for slides' bytes. By default TMPDIR.")
    local_cache_gb: float | None = option(None, "Its size; 0 turns it off. By default a quarter of the free space.")

    def __post_init__(self) -> None:
        require(self, "local_cache_gb", 0 <= (self.local_cache_gb or 0) <= 1e5, "from 0 to 100000")

    @property
    def plan_folder(self) -> Path:
        home = Path(os.environ.get("XDG_CACHE_HOME") or "~/.cache") / "tilestream" / "plans"
        return Path(self.plan_cache or home).expanduser()

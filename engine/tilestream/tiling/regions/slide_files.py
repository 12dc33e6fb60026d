"""Finds the file that goes with each slide in a folder of masks or annotations."""

import re
from collections import defaultdict
from pathlib import Path

from ...cohorts.ids import SlideIndex
from ...core.errors import InputError, SlideError
from ...slides.files import without_extension

_SUFFIX = re.compile(r"[ _.-]+(masks?|tissue|tissue_mask|annotations?)$", re.IGNORECASE)


class SlideFiles:
    """Files are named ID, ID.svs, ID_mask or the like, and then their own extension."""

    def __init__(self, path: Path, extensions: tuple[str, ...], what: str) -> None:
        if not path.exists():
            raise InputError(f"there is no {path}; check the path given for {what}s")
        self._path, self._what, self._extensions = path, what, extensions
        found = sorted(path.rglob("*")) if path.is_dir() else [path]
        self.files = [file for file in found if file.suffix.lower() in extensions and not file.name.startswith(".")]
        self._by_name, self._by_stem = defaultdict(list), defaultdict(list)
        for file in self.files:
            # QuPath names an export after the image: "a.svs - 20x.geojson".
            name = without_extension(re.sub(r"(\.\w{3,4}) - .*", r"\1", file.stem))
            self._by_name[name].append(file)
            self._by_stem[without_extension(_SUFFIX.sub("", name))].append(file)
        self._indexes = [(SlideIndex(files), files) for files in (self._by_name, self._by_stem)]

    def has(self, slide_id: str) -> bool:
        return any(index.find(slide_id) for index, _ in self._indexes)

    def find(self, slide_id: str) -> Path:
        for index, by_name in self._indexes:
            files = [file for name in index.find(slide_id) for file in by_name[name]]
            # A run's masks folder holds a picture beside each outline.
            if len(files) == 2 and {file.suffix for file in files} == {".geojson", ".jpg"}:
                files = [file for file in files if file.suffix == ".geojson"]
            if len(files) > 1:
                raise SlideError(f"{files[0]} and {files[1]} are both its {self._what}; keep one")
            if files:
                return files[0]
        raise SlideError(
            f"no {self._what} file in {self._path}; add {slide_id}{self._extensions[0]}, or leave the slide out"
        )

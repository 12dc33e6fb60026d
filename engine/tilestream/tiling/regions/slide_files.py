"""Finds the file that goes with each slide in a folder of masks or annotations."""

import re
from collections import defaultdict
from pathlib import Path

from ...cohorts.ids import SlideIndex, normalise_name
from ...core.errors import InputError, SlideError
from ...slides.files import scene_id, without_extension, without_scene
from ...slides.formats.table import SCENE_EXTENSIONS, scene_names
from ...storage.urls import Location

_SUFFIX = re.compile(r"[ _.-]+(masks?|tissue|tissue_mask|annotations?)$", re.IGNORECASE)
# QuPath names an export after the file and the image in it: "a.svs - 20x.geojson".
_QUPATH_NAME = re.compile(r"(?P<file>.*?\.\w{3,4}) - (?P<image>.*)")


class SlideFiles:
    """A slide's file is named ID, ID.svs, ID_mask or the like, followed by its own extension."""

    def __init__(self, path: Path, extensions: tuple[str, ...], what: str) -> None:
        if not path.exists():
            raise InputError(f"there is no {path}; check the path given for {what}s")
        self._path, self._what, self._extensions = path, what, extensions
        found = sorted(path.rglob("*")) if path.is_dir() else [path]
        self.files = [file for file in found if file.suffix.lower() in extensions and not file.name.startswith(".")]
        self._scene_name: dict[Path, str] = {}
        by_name, by_stem, by_slide_file = (defaultdict[str, list[Path]](list) for _ in range(3))
        for file in self.files:
            exported = _QUPATH_NAME.fullmatch(file.stem)
            name = without_extension(exported["file"] if exported else file.stem)
            if exported and exported["file"].lower().endswith(SCENE_EXTENSIONS):
                self._scene_name[file] = exported["image"]
                by_slide_file[name].append(file)
            else:
                by_name[name].append(file)
                by_stem[without_extension(_SUFFIX.sub("", name))].append(file)
        self._indexes = [(SlideIndex(files), files) for files in (by_name, by_stem, by_slide_file)]

    def has(self, slide_id: str) -> bool:
        return bool(self._matches(slide_id))

    def candidates(self, slide_id: str) -> list[Path]:
        """The slide's own file, or else the files that are named after any scene of its slide file."""
        files = self._matches(slide_id)
        if not files and self.files == [self._path]:
            raise SlideError(f"{self._path} is not named after this slide; rename it to {slide_id}{self._path.suffix}")
        if not files:
            raise SlideError(
                f"no {self._what} file in {self._path}; add {slide_id}{self._extensions[0]}, or leave the slide out"
            )
        return files if files[0] in self._scene_name else [self._only(files)]

    def find(self, slide_id: str, slide_path: Location | None = None) -> Path:
        """The slide's file. `slide_path` is read only if files are named after scenes."""
        files = self.candidates(slide_id)
        if files[0] not in self._scene_name:
            return files[0]
        remedy = f"rename this slide's {self._what} file to {slide_id}{files[0].suffix}"
        names = scene_names(slide_path) if slide_path else None
        if names is None:
            raise SlideError(f"{files[0]} is named after a scene, but the slide's scenes cannot be read; {remedy}")
        if len(names) <= 1 and not any(names):
            return self._only(files)
        file_id = without_scene(slide_id)
        name = {scene_id(file_id, number): name for number, name in enumerate(names, 1)}.get(slide_id, "")
        if not name or list(map(_letters, names)).count(_letters(name)) > 1:
            raise SlideError(f"{files[0]} is named after a scene, but this scene has no name of its own; {remedy}")
        own = [file for file in files if _is_named(self._scene_name[file], name)]
        if not own:
            others = ", ".join(repr(self._scene_name[file]) for file in files)
            raise SlideError(
                f"no {self._what} file in {self._path} is for the scene {name!r} (there are files for {others}); "
                f"add {slide_id}{files[0].suffix}, or leave the slide out"
            )
        return self._only(own)

    def _matches(self, slide_id: str) -> list[Path]:
        for (index, files), wanted in zip(self._indexes, (slide_id, slide_id, without_scene(slide_id)), strict=True):
            if found := [file for name in index.find(wanted) for file in files[name]]:
                return found
        return []

    def _only(self, files: list[Path]) -> Path:
        # A run's masks folder holds a picture beside each outline.
        if len(files) == 2 and {file.suffix for file in files} == {".geojson", ".jpg"}:
            files = [file for file in files if file.suffix == ".geojson"]
        if len(files) > 1:
            raise SlideError(f"{files[0]} and {files[1]} are both its {self._what}; keep one")
        return files[0]


def _letters(name: str) -> str:
    """QuPath removes from a scene's name the characters that a file name cannot have."""
    return re.sub(r'[\\/:"*?<>|\s]', "", normalise_name(name))


def _is_named(in_file_name: str, scene_name: str) -> bool:
    return _letters(scene_name) in (_letters(in_file_name), _letters(_SUFFIX.sub("", in_file_name)))

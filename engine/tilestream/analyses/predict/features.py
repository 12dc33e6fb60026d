"""Embeds new slides with the settings that a model has stored, and verifies that the features are the model's."""

import json
import shutil
import zlib
from dataclasses import fields
from pathlib import Path
from typing import Any

from ...cohorts.slide_list import SlideSource
from ...core.errors import InputError
from ...core.jobs import jobs_among
from ...core.settings import flag
from ...core.user_code import code_identity
from ...embedding.api import embed
from ...embedding.presets import PRESETS, resolve_encoder_settings
from ...embedding.settings import ComputeSettings
from ...encoders.settings import EncoderOptions, EncoderSettings
from ...runs.results.reader import Result, kind_of
from ...runs.run import Run
from ...runs.signature import UNKNOWN_ENCODER, require_same_features
from ...tiling.regions.regions import RegionSelector
from ...tiling.settings import RegionSettings
from ..common.stored_models import SavedModel, describe_region_rule
from .settings import EmbeddingSettings, PredictConfig

_REGION_FILES = ("annotations", "masks", "keep")
_TILE_OPTIONS = ("size", "mpp", "stain", "icc", "overlap", "max_background", "scale", "min_focus")
_FILTER_FACTS = {"arch": "another architecture", "fitted_on": "other training slides", "threshold": "another threshold"}
_ENCODER_PREFIX = "encoder "
# `ts.embed` itself would warn of failed slides, and would turn the flags in its errors into keywords.
_EMBED = jobs_among(embed)["embed"]


class ModelFeatures:
    """How the tiles of new slides are embedded and chosen for one model."""

    def __init__(self, config: PredictConfig, model: SavedModel) -> None:
        self._config, self._model = config, model
        self._trained_with: dict[str, Any] = model.run_info["settings"] if model.run_info else {}
        tool = self._trained_with.get("imported")
        self._preset = tool if tool in PRESETS else None
        self.notes: list[str] = []
        """The ways in which the new slides may be treated differently from the training slides."""
        self._check_region_files()
        while_embedding, self.regions = self._regions()
        stored = self._encoder_options() | self._tile_options() | vars(while_embedding)
        self._options = stored | {each.name: getattr(config, each.name) for each in fields(EmbeddingSettings)}
        self._options["encoder"] = self._encoder()

        # Models that need the same features share a run. It lies beside the result, which is replaced as a whole.
        segmenter = None if config.segmenter is None else code_identity(config.segmenter)
        needed = [model.signature, stored | while_embedding.stored(), segmenter]
        out, digest = Path(config.out).resolve(), zlib.crc32(json.dumps(needed, sort_keys=True).encode())
        self._folder = out.with_name(f"{out.name}.features-{digest:08x}")

    def embed(self, sources: list[SlideSource]) -> Run:
        """Slides that an earlier command has embedded are not embedded again."""
        workers = int(len(sources) > 1) if self._config.workers is None else self._config.workers
        # A new run starts with one slide, so that a wrong encoder is refused before it has taken hours.
        parts = [sources] if self._folder.exists() and not self._config.redo else [sources[:1], sources[1:]]
        for part in filter(None, parts):
            self._embed(part, workers)
            self._verify()
        run = Run(self._folder)
        self._model.require_applicable(run, self.regions)
        return run

    def _embed(self, sources: list[SlideSource], workers: int) -> None:
        options = self._options | vars(self._config.part(ComputeSettings))
        config = _EMBED.configure(sources, self._folder, workers=workers, **options)
        try:
            _EMBED.function(config)
        except InputError as error:
            raise InputError(
                f"{error}. The model needs the encoder {self._model.signature['encoder']}; "
                "if that came from files, give them as --encoder or --weights"
            ) from error

    def _verify(self) -> None:
        try:
            require_same_features(self._model.signature, Run(self._folder))
        except InputError as error:
            shutil.rmtree(self._folder)  # These features would block the next attempt, and no result uses them.
            cause = str(error).rpartition(";")[0].replace(str(self._folder), "this embedding")
            flags = "--stain-target" if "stain_target" in cause else "--encoder and --weights"
            raise InputError(f"{cause}; give the {flags} with which the training slides were embedded") from error

    def _encoder(self) -> Any:
        name, tool = self._model.signature["encoder"], self._trained_with.get("imported")
        if name == UNKNOWN_ENCODER:
            raise InputError(
                "the model was trained on imported features whose encoder is unknown; "
                "import them again with --encoder NAME, and train the model again"
            )
        if f"{_ENCODER_PREFIX}weights_sha256" not in self._model.signature:
            made_by = f"{tool or 'another tool'} computed the training features with {name}"
            if self._config.encoder is None:
                raise InputError(f"{made_by}, and its weights cannot be verified; give --encoder to accept that")
            self.notes.append(f"Only the encoder's name and width were verified, because {made_by}.")
        if self._config.encoder is not None:
            return self._config.encoder
        if name.endswith(" from pretrain"):
            raise InputError(f"the model's encoder is a {name}; give the folder that `pretrain` wrote as --encoder")
        return name

    def _encoder_options(self) -> dict[str, Any]:
        described = {
            key.removeprefix(_ENCODER_PREFIX): value
            for key, value in self._model.signature.items()
            if key.startswith(_ENCODER_PREFIX)
        }
        settings = EncoderSettings.from_description(described, self._model.signature["encoder"], None)
        settings = resolve_encoder_settings(settings, self._preset)
        return {each.name: getattr(settings, each.name) for each in fields(EncoderOptions)}

    def _tile_options(self) -> dict[str, Any]:
        trained_with, config = self._trained_with, self._config
        scale = {"scale": PRESETS[self._preset].tiles["scale"]} if self._preset else {}
        stored = scale | trained_with | self._model.signature
        options = {name: stored[name] for name in _TILE_OPTIONS if stored.get(name) is not None}
        if "mpp" not in options:
            raise InputError(
                "the pixel size of the model's tiles is unknown; "
                "import its features again with --slides or --slide-mpp, and train the model again"
            )
        if options.get("scale") == "level-0":
            del options["scale"]  # A new slide's level 0 may have another pixel size.
        if not trained_with:
            self.notes.append("The training run is gone, so the overlap and the background limit are the defaults.")
        if config.segmenter is not None and code_identity(config.segmenter) != trained_with.get("segmenter"):
            self.notes.append(
                "The training slides' tissue was not found with this --segmenter, or its code has changed."
            )
        replaced = [name for name in ("masks", "segmenter") if trained_with.get(name) and not getattr(config, name)]
        replaced += [name for name in ("coords_from", "imported") if trained_with.get(name)]
        if replaced and not config.masks:
            options.pop("max_background", None)
            how = "another tool" if replaced[0] == "imported" else flag(replaced[0])
            self.notes.append(f"The training tiles were chosen with {how}, and these by the default tissue detector.")
        return options

    def _check_region_files(self) -> None:
        rule = self._model.region_rule
        for name in _REGION_FILES:
            is_given = getattr(self._config, name) is not None
            trained_on = f"the model was trained on {describe_region_rule(rule)}"
            if name in rule and not is_given:
                how = f". {self._how_to_filter()}" if name == "keep" else ""
                raise InputError(f"{trained_on}; give {flag(name)} for the new slides too{how}")
            if is_given and name not in rule and name != "masks":  # A mask may also correct the tissue's outline.
                raise InputError(f"{trained_on}; leave out {flag(name)}")
        keep, own = self._config.keep, self._training_filter()
        if own and isinstance(keep, Path) and kind_of(keep) == "filter":
            given = Result(keep).facts
            if differing := [text for key, text in _FILTER_FACTS.items() if given.get(key) != own.facts.get(key)]:
                cause = f"{keep} is not the filter that chose the model's tiles, as it has {differing[0]}"
                raise InputError(f"{cause}. {self._how_to_filter()}")

    def _training_filter(self) -> Result | None:
        """The filter that the model's command was given as --keep, unless it has changed since."""
        used = self._model.result.facts.get("sources", {}).get("filter")
        if not used or kind_of(folder := self._model.result.source("filter")) != "filter":
            return None
        found = Result(folder)
        return found if found.facts["files"].get(used["file"]) == used["checksum"] else None

    def _how_to_filter(self) -> str:
        own = self._training_filter()
        command = f"tilestream filter NEW_RUN --model {own.path if own else 'FILTER'}"
        return f"To apply a filter to them, embed them into a new run, and give the result of `{command}`"

    def _regions(self) -> tuple[RegionSettings, RegionSettings]:
        """The regions that apply during and after embedding. A stain is fitted only on the tiles that are embedded."""
        rule, before = self._model.region_rule, self._trained_with
        after = {name: value for name, value in self._model.result.facts["settings"].items() if name in rule}
        files = {name: getattr(self._config, name) for name in _REGION_FILES}
        during = {name: file for name, file in files.items() if before.get(name) or name not in rule}
        later = {name: file for name, file in files.items() if name in rule and (after.get(name) or name not in during)}
        for name in ("classes", "exclude_classes"):
            during[name] = before.get(name)
            later[name] = after.get(name) or (None if before.get(name) else rule.get(name))
        during["frame"] = before.get("frame", "auto")
        later["frame"] = self._model.result.facts["settings"].get("frame", "auto")
        both = RegionSettings(**during), RegionSettings(**later)
        for each in both:
            RegionSelector(each)  # This refuses a missing folder before any slide is embedded.
        return both

"""The manifests that public archives export: the GDC's table of files, and the Imaging Data Commons' s5cmd script."""

import re
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path, PurePosixPath

from ..core.errors import InputError
from ..slides.formats.table import has_slide_extension
from ..storage import gdc
from ..storage.urls import Url, locate
from .tables import Table, read_text

GDC_COLUMNS = ("filename", "file_name")
"""A table without a path column is a GDC manifest if it has one of these, and a column of file ids."""

_GDC_IDS = ("file_id", "id")
_S5CMD = re.compile(r"""(?:cp|sync)\s(?:.*?\s)?["']?((?:s3|gs)://[^\s"']+)""")


def is_gdc_manifest(table: Table) -> bool:
    key = table.first_of(_GDC_IDS)
    ids = table.columns[key] if key and table.first_of(GDC_COLUMNS) else None
    return ids is not None and (not ids or any(re.fullmatch(gdc.UUID, each.lower()) for each in ids))


def gdc_files(table: Table) -> Iterator[tuple[Url, str]]:
    """Each row's URL, which carries the file's name, and why the file is not a slide, if it is not."""
    id_key, name_key = table.first_of(_GDC_IDS), table.first_of(GDC_COLUMNS)
    assert id_key and name_key
    gdc.read_token()  # A bad token file stops the job now, instead of failing every slide.
    for row, (file_id, name) in enumerate(zip(table.columns[id_key], table.columns[name_key], strict=True)):
        if not re.fullmatch(gdc.UUID, file_id.lower()):
            raise InputError(f"{table.place(id_key, [row])}: {file_id!r} is not a GDC file id; correct or remove it")
        if not (name := PurePosixPath(name.replace("\\", "/")).name):
            raise InputError(f"{table.place(name_key, [row])} is empty; fill it in or remove the row")
        url = locate(gdc.file_address(file_id.lower()))
        if not (isinstance(url, Url) and url.is_http) or url.query or url.is_malformed:
            raise InputError(f"{gdc.ENDPOINT_VARIABLE} is not a server's address; write it as https://HOST or unset it")
        refusal = "the manifest lists this file, which is not a slide; remove its row, or export only slide images"
        yield replace(url, file_name=name), "" if has_slide_extension(name) else refusal


def s5cmd_urls(path: Path) -> list[Url] | None:
    """The source of each `cp s3://BUCKET/SERIES/* .` line, or None if the file is not such a script."""
    if path.suffix.lower() not in (".s5cmd", ".txt"):
        return None
    lines = [(number, line.strip().strip('"')) for number, line in enumerate(read_text(path).splitlines(), 1)]
    commands = [(number, _S5CMD.match(line)) for number, line in lines if line and not line.startswith(("#", "```"))]
    if path.suffix.lower() == ".txt" and not (commands and commands[0][1]):
        return None
    urls = []
    for number, command in commands:
        source = command[1] if command else ""
        if "*" in source.removesuffix("/*") or not isinstance(url := locate(source), Url):
            raise InputError(f"{path}, line {number} is not of the form `cp s3://BUCKET/SERIES/* .`; correct it")
        urls.append(url)
    return urls

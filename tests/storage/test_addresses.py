"""What is shown and stored of a URL."""

import pickle
from dataclasses import asdict, replace
from pathlib import Path

import pytest

from tilestream.core.errors import InputError
from tilestream.storage.urls import locate

SIGNINGS = {
    "S3": "X-Amz-Algorithm=AWS4-HMAC-SHA256&X-Amz-Credential={0}%2F2026&X-Amz-Date={0}&X-Amz-Expires=60"
    "&X-Amz-SignedHeaders=host&X-Amz-Security-Token={0}&X-Amz-Signature={0}&x-id=GetObject",
    "S3, version 2": "AWSAccessKeyId={0}&Signature={0}%3D&Expires={0}",
    "GCS": "X-Goog-Algorithm=GOOG4-RSA-SHA256&X-Goog-Credential={0}&X-Goog-Date={0}&X-Goog-Signature={0}",
    "CloudFront": "Policy={0}&Signature={0}&Key-Pair-Id={0}",
    "Azure": "sp=r&st={0}&se={0}&spr=https&sv=2024-11-04&sr=b&skoid={0}&skt={0}&sig={0}",
    "token": "access_token={0}",
}


@pytest.mark.parametrize("query", SIGNINGS.values(), ids=SIGNINGS)
def test_a_url_that_is_signed_again_is_the_same(query):
    first, second = (locate(f"https://host/a%20b.svs?versionId=7&{query.format(key)}") for key in ("hunter2", "other"))
    assert first == second == locate(str(first)) and hash(first) == hash(second)
    assert (str(first), first.name) == ("https://host/a%20b.svs?versionId=7", "a b.svs")
    assert pickle.loads(pickle.dumps(first)).secrets.query == f"versionId=7&{query.format('hunter2')}"


@pytest.mark.parametrize(
    "given",
    [
        "https://host/a.svs?unknown=hunter2",
        "https://host/a.svs?hunter2",
        "https://host/a.svs#access_token=hunter2",
        "https://host/get?file=https%3A%2F%2Fother%2Fa.svs%3Fsig%3Dhunter2",
        "https://me:hunter2@host/a.svs",
        "https://me:hunter2/hunter2@host/a.svs",
        "https://host:port/a.svs?hunter2",
        Path("https://host/a.svs?sig=hunter2"),
    ],
)
def test_nothing_that_may_be_a_secret_is_shown(given):
    url = locate(given)
    assert "hunter2" not in f"{url} {url!r} {url.name} {asdict(url)} {vars(url)} {url / 'b'}"
    assert str(locate(str(url))) == str(url)


def test_a_query_that_chooses_the_file_tells_urls_apart():
    urls = [locate(f"https://host/download?{query}&sig=x") for query in ("id=1", "id=2", "slide=1", "slide=2")]
    assert len({*urls}) == len({*map(str, urls)}) == len({url.name for url in urls}) == 4
    assert [url.name for url in urls[:2]] == ["download-id-1", "download-id-2"]
    assert locate("https://host/download?sig=y&slide=1") == urls[2]


def test_a_name_and_parts_are_stored_and_get_their_secrets_back():
    parts = locate("https://host/s/0.dcm?sig=a"), locate("https://other/1.dcm?id=1&sig=b")
    url = replace(parts[0], file_name="a&b #1.dcm", parts=parts)
    assert locate(str(url)) == url and "sig" not in str(url) and url.name == "a&b #1.dcm"
    stored = [locate(str(part)).with_secrets_of(url) for part in (*parts, "https://third/s/0.dcm")]
    assert [each.secrets.query for each in stored] == ["sig=a", "id=1&sig=b", ""]


def test_a_message_that_quotes_a_url_loses_its_secrets():
    error = InputError("'https://me:pw@h/a b.csv?sig=x&id=1' or /x/https:/h/b?token=y; is it a table?")
    assert str(error) == "'https://h/a b.csv?id=1' or /x/https:/h/b; is it a table?"

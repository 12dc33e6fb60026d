"""What a run says about a mistyped path or slide id."""

import numpy as np
import pytest

import tilestream as ts
from tests.support.runs import feature_run


def test_a_missing_folder_is_not_said_to_lack_a_file(tmp_path):
    with pytest.raises(ts.InputError, match="is not a run, as it does not exist"):
        ts.open_run(tmp_path / "rnu")


def test_a_barcode_or_a_file_name_is_told_the_one_id_that_fits(tmp_path):
    first, second = "TCGA-05-4418-01Z.f386", "TCGA-05-4420-01Z.8c62"
    run = feature_run(tmp_path / "run", dict.fromkeys([first, second], np.ones((2, 4))))
    for typed, remedy in [("tcga-05-4418", first), (f"{second}.svs", second), ("TCGA-05", "lists the ids")]:
        with pytest.raises(ts.InputError) as refusal:
            run.features(typed)
        assert remedy in str(refusal.value).rpartition(";")[2]

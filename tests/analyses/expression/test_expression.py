import gzip

import numpy as np
import pandas as pd
import pytest
from hypothesis import given, strategies as st
from scipy.cluster.hierarchy import cophenet
from scipy.stats import gmean
from sklearn.cluster import AgglomerativeClustering
from sklearn.decomposition import PCA

import tilestream as ts
from tests.support.command import tilestream
from tests.support.runs import feature_run
from tilestream.analyses.common.blocks import Caution, Collapsed
from tilestream.analyses.expression import counts as counts_module
from tilestream.analyses.expression.analysis import analyse, size_factors
from tilestream.analyses.expression.counts import SampleIndex, read_counts
from tilestream.analyses.expression.result import ExpressionResult
from tilestream.analyses.expression.settings import ExpressionSettings
from tilestream.core import limits
from tilestream.core.errors import InputError
from tilestream.runs.results.writer import write_result

PATIENTS = ["TCGA-BA-0001", "TCGA-BA-0002", "p-3", "007"]
SLIDES = ["TCGA-BA-0001-01Z-00-DX1.ab12", "TCGA-BA-0002-01Z-00-DX1.cd34", "H3", "H7"]
COUNTS = pd.DataFrame([[5, 0, 1200, 7], [60, 70, 80, 90], [3, 4, 1, 2]], ["A1BG", "MARCH1", "TP53"], PATIENTS)
PLAIN = COUNTS.to_csv(index_label="gene")


def read(path, data=None, estimated=False, patients=PATIENTS, slides=SLIDES, ids="auto"):
    if data is not None:
        path.write_bytes(data if isinstance(data, bytes) else data.encode())
    index = SampleIndex(patients, dict(zip(slides, patients, strict=True)), ids)
    return read_counts(path, index, estimated, include_normal=False)


def named(*columns, **options):
    return COUNTS.set_axis(columns, axis=1).to_csv(**options)


def feature_counts():
    files = [f"/data/bam/{name}Aligned.sortedByCoord.out.bam" for name in PATIENTS]
    table = COUNTS.set_axis(files, axis=1)
    for name, value in {"Length": 900, "Strand": "+;+", "Start": "11;120", "Chr": "chr1;chr1"}.items():
        table.insert(0, name, value)
    comment = '# Program:featureCounts v2.0.1; Command:"featureCounts" ' + " ".join(f'"{each}"' for each in files)
    return comment + "\n" + table.to_csv(sep="\t", index_label="Geneid")


FORMS = {
    "plain.csv": PLAIN,
    "featurecounts.txt": feature_counts(),
    "geo.txt.gz": gzip.compress(
        f'!Series_title\t"x"\n{COUNTS.to_csv(sep=chr(9), index_label="ID_REF")}!series_matrix_table_end\n'.encode()
    ),
    "star.csv": PLAIN.replace("A1BG", "N_unmapped,9,9,9,9\nN_noFeature,8,8,8,8\nA1BG") + "__no_feature,7,7,7,7\n",
    "write_table.txt": named("TCGA.BA.0001.01A", "TCGA.BA.0002.01A", "p.3", "X007", sep=" ", index_label=False),
    "slides.csv": named("tcga-ba-0001-01z-00-dx1", SLIDES[1] + ".svs", "H3.svs", "h7"),
    "aliquots.csv": named("TCGA-BA-0001-01A-11R-1436-07", "TCGA-BA-0002-01", "p-3.bam", "007_sorted.bam"),
    "excel.csv": ("RNA;;\n\n" + PLAIN.replace(",", ";") + ";;;;\nTotal;68;74;1281;99\n")
    .replace("\n", ";\r\n")
    .replace("1200", "1.200,0")
    .encode("utf-16"),
    "margin.csv": "," + named(*PATIENTS).replace("\n", "\n,"),
    "numbered.csv": COUNTS.reset_index(names="Gene Symbol").to_csv(),
}


@pytest.mark.parametrize("name", FORMS)
def test_counts_are_read_as_tools_write_them(tmp_path, name, monkeypatch):
    monkeypatch.setattr(counts_module, "_CELLS_AT_ONCE", 10)
    counts = read(tmp_path / name, FORMS[name])
    assert (list(counts.genes.gene), list(counts.samples.patient_id)) == (list(COUNTS.index), PATIENTS)
    assert counts.values.tolist() == COUNTS.to_numpy().tolist()


def test_a_workbook_is_read_from_its_sheet_with_samples(tmp_path):
    with pd.ExcelWriter(tmp_path / "counts.xlsx") as book:
        pd.DataFrame({"About": ["RNA"]}).to_excel(book, sheet_name="Notes")
        COUNTS.to_excel(book, sheet_name="Counts", startrow=2)
    assert read(tmp_path / "counts.xlsx").values.tolist() == COUNTS.to_numpy().tolist()


def test_gaps_repeats_and_extra_samples_are_settled_and_counted(tmp_path):
    text = """gene_id,gene_name,TCGA-BA-0001-11A,TCGA-BA-0001-01A,TCGA-BA-0002,H3,p-3,stranger,007,H7
        g1,TP53,900,10,20,1,30,5,NA,0
        g2,,900,1,2,1,3,5,4,0
        g2,MYC,900,1,50,1,3,5,9,0
        g3,KRAS,,,,,,,,
        g4,EGFR,900,4.6,--,1,7,5,8,0"""
    counts = read(tmp_path / "counts.csv", text, estimated=True)
    assert counts.values.tolist() == [[10, 20, 30, 20], [1, 50, 3, 9], [5, 7, 7, 8]]
    assert list(counts.genes["name"]) == ["TP53", "MYC", "EGFR"]
    assert (counts.duplicate_genes, counts.missing_values) == (1, 2)
    reasons = {column: reason.split()[0] for column, reason in counts.left_out.to_numpy()}
    assert reasons == {"stranger": "names", "TCGA-BA-0001-11A": "normal", "H3": "the", "H7": "no"}


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ((COUNTS / COUNTS.sum() * 1e6).to_csv(), "as TPM and CPM do"),
        (np.log2(COUNTS + 1).to_csv(), "as small as logarithms"),
        ((COUNTS - 3).to_csv(), "row 2: -3 is negative"),
        ((COUNTS * 0.37).to_csv(), "not FPKM, or --estimated"),
        (PLAIN.replace("70", "inf"), "too large"),
        (PLAIN.replace("80", "low"), "column 'p-3', row 3: 'low' is not a number"),
        (PLAIN.replace("1200", '"1,200"'), "may be a decimal or thousands"),
        (PLAIN.replace("70", "7,0"), "row 3 is longer than the header"),
        (PLAIN.replace("1200", "1,2,0,0"), "longer than the header"),
        (PLAIN.replace("\n", ",99\n").replace(",99", "", 1), "row 2 is longer than the header"),
        (PLAIN.replace("TP53", '"TP53'), "quote"),
        (COUNTS.T.to_csv(), "give genes as rows"),
        (COUNTS.to_csv(index=False), "no column of genes"),
        (COUNTS[:0].to_csv(), "no genes"),
        (COUNTS.iloc[:, :2].to_csv(), "counts of 2 patients"),
        ("", "no row"),
    ],
    ids=lambda text: text[-20:],
)
def test_what_is_not_counts_is_named(tmp_path, text, cause):
    with pytest.raises(InputError, match=cause):
        read(tmp_path / "counts.csv", text)


def test_numbered_patients_are_not_mistaken(tmp_path):
    numbered = {"patients": ["1", "2", "3", "4"], "slides": ["2", "3", "4", "5"]}
    with pytest.raises(InputError, match="no row"):
        read(tmp_path / "counts.csv", named("a", "b", "c", "d"), ids="patient", **numbered)
    with pytest.raises(InputError, match="may be patient 1 or 2; give --sample-ids"):
        read(tmp_path / "counts.csv", named(2, 3, 4, 5), **numbered)
    assert list(read(tmp_path / "counts.csv", ids="slide", **numbered).samples.patient_id) == numbered["patients"]


def test_a_packed_file_is_unpacked_only_up_to_the_limit(tmp_path, monkeypatch):
    packed = gzip.compress((PLAIN + "g,1,1,1,1\n" * 1000).encode())
    with pytest.raises(InputError, match="cannot read"):
        read(tmp_path / "counts.gz", packed[:-20])
    monkeypatch.setattr(limits, "TABLE_BYTES", limits.Limit(1000, "bytes", "trim it", InputError))
    with pytest.raises(InputError, match="over the limit"):
        read(tmp_path / "counts.gz", packed)


@given(st.integers(0, 99), st.integers(3, 12))
def test_the_analysis_is_ideps(seed, samples):
    rng = np.random.default_rng(seed)
    means = np.exp(rng.normal(4, 5, (300, 1)) + rng.normal(0, 0.5, (300, samples)))
    counts = pd.DataFrame(rng.poisson(means * rng.uniform(0.3, 3, samples)))
    ours = analyse(counts.to_numpy(float), ExpressionSettings(genes=20))

    kept = counts[(counts / counts.sum() * 1e6 >= 0.5).sum(axis=1) >= 3]
    everywhere = kept[kept.min(axis=1) > 0]
    factors = np.exp(np.log(everywhere.div(gmean(everywhere, axis=1), axis=0)).median())
    logs = np.log2(kept / factors + 4)
    top = logs.std(axis=1).nlargest(20).index
    assert (ours.expressed, list(ours.top)) == (len(kept), list(top))
    np.testing.assert_allclose(ours.normalised, logs.loc[top])
    pca = PCA(2, svd_solver="full").fit(logs.T)
    np.testing.assert_allclose(np.abs(ours.components), np.abs(pca.transform(logs.T)), atol=1e-7)
    np.testing.assert_allclose(ours.explained, pca.explained_variance_ratio_)
    tree = AgglomerativeClustering(linkage="average", compute_distances=True).fit(ours.shown.T)
    np.testing.assert_allclose(np.unique(cophenet(ours.sample_tree)), tree.distances_)


def test_depth_is_judged_by_most_genes_and_not_by_the_most_expressed():
    counts = np.outer(np.arange(1, 50), [1.0, 2, 4])
    counts[0, 0] = 1e6
    np.testing.assert_allclose(size_factors(counts), [0.5, 1, 2])
    with pytest.raises(InputError, match="no gene has reads in every sample"):
        size_factors(1 - np.eye(3))


def test_the_planted_genes_split_the_patients_by_their_label(synthetic, tmp_path):
    command = "expression", synthetic.run.path, "--counts", synthetic.counts, "--out", tmp_path / "out"
    assert "give --table and --label" in tilestream(*command).err
    assert tilestream(*command, "--table", synthetic.table, "--label", "P16", "--where", "age>=50").status == 0
    result = ExpressionResult(tmp_path / "out", "expression")
    samples, clinical = result.table("samples.csv"), pd.read_csv(synthetic.table).query("age >= 50")
    assert samples[["patient_id", "label"]].to_numpy().tolist() == clinical[["patient_id", "p16"]].to_numpy().tolist()
    assert set(result.table("genes.csv").gene[:40]) == {f"GENE{number + 1}" for number in range(40)}
    for order in ("pc1", "heatmap_column"):
        labels = samples.sort_values(order).label
        assert (labels != labels.shift()).sum() == 2
    assert result.section().title == "Gene expression"


def test_predictions_come_from_classify(tmp_path):
    run = feature_run(tmp_path / "run", {"H3": np.ones((2, 4))}).path
    predictions = pd.DataFrame(
        {"patient_id": [*PATIENTS, "no RNA"], "label": list("01010"), "predicted": list("01110")}
    )
    with write_result(run / "classify", "classify") as draft:
        draft.table("patients.csv", predictions)
        draft.table("predictions.csv", predictions.assign(slide_id=[*SLIDES, "H9"]))
        draft.facts |= {"label": "p16", "classes": ["0", "1"]}
    (counts := tmp_path / "counts.csv").write_text(FORMS["slides.csv"])
    assert "lower --min-cpm" in tilestream("expression", run, "--counts", counts, "--min-samples", 5).err
    assert tilestream("expression", run, "--counts", counts).status == 0
    blocks = ExpressionResult(run / "expression").section().blocks
    (wrong,) = (each.blocks[0].rows for each in blocks if isinstance(each, Collapsed) and "Wrong" in each.summary)
    assert [row[:3] for row in wrong] == [["p-3", "0", "1"]]
    assert any(isinstance(each, Caution) and "1 of the 5" in each.text for each in blocks)

    # Without the classifier, the same table and label give no predictions, so the earlier result must be kept.
    (run / "classify").rename(tmp_path / "classifier")
    table = predictions.drop(columns="predicted").assign(slide_id=[*SLIDES, "H9"]).rename(columns={"label": "p16"})
    run = feature_run(tmp_path / "whole", {name: np.full((2, 4), n) for n, name in enumerate(table.slide_id)}).path
    ts.expression(run, counts=counts, table=table, label="p16", classification=tmp_path / "classifier")
    assert (ts.expression(run, counts=counts, table=table, label="p16").samples.predicted == "").all()
    assert ts.open_result(run / "expression.classification-classifier").samples.predicted.tolist() == list("0111")


def test_a_patient_without_a_label_is_not_predicted_wrongly(tmp_path):
    run = feature_run(tmp_path / "run", {"H3": np.ones((2, 4))})
    rows = pd.DataFrame({"patient_id": PATIENTS, "label": ["0", "1", "", ""], "predicted": list("0110")})
    with write_result(run.path / "classify", "classify") as draft:
        draft.table("patients.csv", rows)
        draft.table("predictions.csv", rows.assign(slide_id=SLIDES))
        draft.facts |= {"label": "p16", "classes": ["0", "1"]}
    headline = ts.expression(run, counts=COUNTS).section().blocks[0]
    assert headline.items[-1] == ("0", "patients that the model got wrong")


def test_python_callers_pass_frames_and_are_asked_about_a_doubtful_label(tmp_path):
    run = feature_run(tmp_path / "run", {name: np.full((2, 4), number) for number, name in enumerate(SLIDES)})
    table = pd.DataFrame({"slide_id": SLIDES, "patient_id": PATIENTS, "p16": ["neg", "pos", "indeterminate", "pos"]})
    with pytest.raises(ts.InputError, match=r"'indeterminate' may be a class or a missing result.*`class_names`"):
        ts.expression(run, counts=COUNTS, table=table, label="p16")
    result = ts.expression(run, counts=COUNTS, table=table, label="p16", class_names="neg,indeterminate,pos")
    assert result.samples.label.tolist() == table.p16.tolist()
    assert result.samples.reads.tolist() == COUNTS.sum().tolist() and set(result.genes.gene) == set(COUNTS.index)

"""`import`, `export`, presets and --coords-from, against files laid out as the other tools write them."""

import h5py
import numpy as np
import pandas as pd
import pytest
import timm
import torch
from PIL import Image
from safetensors.torch import save_file

import tilestream as ts
from tests.support.command import tilestream
from tests.support.files import collect, jpeg, openslide_region, tiles_of, write_encoded
from tests.support.outlines import feature, ring, write
from tilestream.demo.slides import write_slide

COORDS = np.array([[512, 0], [512, 512], [0, 512], [1024, 1024]])
FEATURES = np.random.default_rng(0).normal(size=(4, 6)).astype(np.float32)
TRIDENT = {"patch_size": 256, "patch_size_level0": 512, "level0_magnification": 40, "target_magnification": 20}
TRIDENT |= {"level0_width": 1600, "level0_height": 1300}


def write_h5(path, attributes=(), on_coords=(), **datasets):
    path.parent.mkdir(parents=True, exist_ok=True)
    with h5py.File(path, "w") as file:
        file.attrs.update(attributes)
        file.update(datasets)
        file["coords"].attrs.update(on_coords)


def foreign(folder, tool, name="a"):
    """The same four tiles of a slide at 0.25 µm/px."""
    if tool == "trident":
        job = folder / "20x_256px_0px_overlap"
        write_h5(job / "patches" / f"{name}_patches.h5", on_coords=TRIDENT, coords=COORDS)
        write_h5(job / "features_uni_v1" / f"{name}.h5", on_coords=TRIDENT, coords=COORDS, features=FEATURES)
        write_h5(job / "slide_features_titan" / f"{name}.h5", coords=COORDS, features=FEATURES[0])
    elif tool == "clam":
        patch = {"patch_size": 128, "patch_level": 1, "downsample": [4.0002, 4.0003]}
        write_h5(folder / "patches" / f"{name}.h5", on_coords=patch, coords=COORDS)
        write_h5(folder / "h5_files" / f"{name}.h5", coords=COORDS.astype(np.int32), features=FEATURES)
    else:
        attributes = {"unit": "um", "tile_size_um": 128.0, "tile_size_px": 224, "extractor": "uni"}
        write_h5(
            folder / "uni-1a2b" / "site" / f"{name}.h5",
            attributes,
            coords=COORDS / 4,
            feats=FEATURES.astype(np.float16),
        )
    return folder


@pytest.fixture(scope="module")
def embedded(tmp_path_factory, scene, tiny_weights):
    folder = tmp_path_factory.mktemp("embedded")
    slides = [write_slide(folder / "007.svs", scene, 0.2527), write_slide(folder / "b.1.svs", scene, 0.499)]
    tilestream("embed", *slides, "--out", folder / "run", "--encoder", "test_resnet", "--weights", tiny_weights)
    return ts.open_run(folder / "run")


@pytest.mark.parametrize("tool", ["trident", "clam", "stamp"])
def test_export_then_import_returns_the_same(tmp_path, embedded, tool):
    for _ in range(2):
        assert tilestream("export", embedded.path, "--format", tool, "--out", tmp_path / tool).status == 0
    slides = ["--slides", embedded.path.parent] if tool == "clam" else []
    assert tilestream("import", tmp_path / tool, "--out", tmp_path / "back", *slides).status == 0
    back = ts.open_run(tmp_path / "back")
    for slide_id in ("007", "b.1"):
        np.testing.assert_array_equal(back.coords(slide_id), embedded.coords(slide_id))
        np.testing.assert_array_equal(back.features(slide_id), embedded.features(slide_id))
    columns = ["slide_mpp", "tile_side", "width"]
    np.testing.assert_allclose(back.slides[columns], embedded.slides[columns])


def test_exports_have_each_tools_layout(tmp_path, embedded):
    for tool in ("trident", "clam", "stamp"):
        tilestream("export", embedded.path, "--format", tool, "--out", tmp_path)
    coords, features = embedded.coords("007"), embedded.features("007")
    with h5py.File(tmp_path / "20x_256px_0px_overlap/features_test_resnet/007.h5") as file:
        assert TRIDENT.items() <= dict(file["coords"].attrs).items()
        assert (file["coords"].dtype, file["features"].attrs["encoder"]) == (np.int64, "test_resnet")
    assert (tmp_path / "20x_256px_0px_overlap/patches/007_patches.h5").exists()
    with h5py.File(tmp_path / "patches/007.h5") as file:
        assert (file["coords"].attrs["patch_size"], file["coords"].attrs["patch_level"]) == (512, 0)
    assert torch.equal(torch.load(tmp_path / "pt_files/007.pt", weights_only=True), torch.from_numpy(features).float())
    with h5py.File(tmp_path / "test_resnet/007.h5") as file:
        assert (file["feats"].dtype, file.attrs["unit"], file.attrs["tile_size_px"]) == (np.float16, "um", 256)
        assert file.attrs["tile_size_um"] == pytest.approx(512 * 0.2527)
        np.testing.assert_allclose(file["coords"], coords * 0.2527, rtol=1e-6)


def test_export_selects_and_does_not_write_over_other_files(tmp_path, embedded):
    (keep := tmp_path / "keep.csv").write_text("slide_id,x,y\nb.1,512,512\n")
    command = "export", embedded.path, "--format", "clam", "--out", tmp_path
    tilestream(*command)
    assert "exists and differs" in tilestream(*command, "--keep", keep).err
    assert len(torch.load(tmp_path / "pt_files/b.1.pt")) > 1
    assert tilestream(*command, "--keep", keep, "--overwrite").status == 0
    assert len(torch.load(tmp_path / "pt_files/b.1.pt")) == 1
    assert not list(tmp_path.rglob("007.*"))


@pytest.mark.parametrize(
    ("tool", "flags"),
    [("trident", []), ("clam", ["--slide-mpp", 0.25]), ("clam", ["--mpp", 1]), ("stamp", ["--slide-mpp", 0.25])],
)
def test_foreign_files_import_and_can_be_selected_from(tmp_path, tool, flags):
    assert tilestream("import", foreign(tmp_path / "in", tool), "--out", tmp_path / "run", *flags).status == 0
    run = ts.open_run(tmp_path / "run")
    assert run.slides[["slide_id", "slide_mpp", "tile_side"]].to_numpy().tolist() == [["a", 0.25, 512]]
    np.testing.assert_array_equal(run.coords("a"), COORDS)
    view = run.select(annotations=write(tmp_path / "f" / "a.geojson", feature(ring(0, 600, 1000, 1000))))
    np.testing.assert_array_equal(view.features("a"), FEATURES[1:3].astype(np.float16))


def test_clam_is_asked_for_a_pixel_size_and_its_spacing_gives_the_side(tmp_path):
    write_h5(tmp_path / "in" / "a.h5", coords=COORDS, features=FEATURES)
    result = tilestream("import", tmp_path / "in", "--out", tmp_path / "run")
    assert (result.status, "--slide-mpp" in result.err, (tmp_path / "run").exists()) == (2, True, False)
    assert (
        "512 px at level 0" in tilestream("import", tmp_path / "in", "--out", tmp_path / "run", "--slide-mpp", 0.25).err
    )


def test_stamp_imports_without_a_pixel_size_but_cannot_be_placed(tmp_path):
    assert tilestream("import", foreign(tmp_path / "in", "stamp"), "--out", tmp_path / "run").status == 0
    run = ts.open_run(tmp_path / "run")
    np.testing.assert_array_equal(run.coords("a"), COORDS // 512 * 224)
    with pytest.raises(ts.SlideError, match="import it again with --slides"):
        run.select(annotations=write(tmp_path / "f" / "a.geojson", feature(ring(0, 0, 9, 9)))).coords("a")


def test_bad_feature_files_fail_alone(tmp_path):
    folder = tmp_path / "in"
    files = {
        "good": FEATURES,
        "narrow": FEATURES[:, :2],
        "short": FEATURES[:3],
        "huge": FEATURES * 1e9,
        "none": FEATURES[:0],
    }
    for name, features in files.items():
        write_h5(folder / f"{name}.h5", coords=COORDS[: 0 if name == "none" else 4], features=features)
    (folder / "cut.h5").write_bytes((folder / "good.h5").read_bytes()[:900])
    assert tilestream("import", folder, "--out", tmp_path / "run", "--slide-mpp", 0.5).status == 1
    slides = ts.open_run(tmp_path / "run").slides.set_index("slide_id")
    assert slides.status.to_dict() == dict.fromkeys([*files, "cut"], "failed") | {"good": "done", "none": "empty"}
    assert all(f"{name}.h5" in reason for name, reason in slides.reason[slides.status == "failed"].items())


def test_two_encoders_in_one_folder_are_refused(tmp_path):
    write_h5(
        foreign(tmp_path, "trident") / "20x_256px_0px_overlap/features_gigapath/a.h5", coords=COORDS, features=FEATURES
    )
    assert (
        "are both of slide a; give the folder of one" in tilestream("import", tmp_path, "--out", tmp_path / "run").err
    )


@pytest.mark.parametrize("source", ["trident", "clam", "stamp", "run"])
def test_coords_from_reuses_tiles_in_their_order(tmp_path, scene, source):
    slide, folder = write_slide(tmp_path / "a.svs", scene, 0.25), foreign(tmp_path / "in", source)
    if source == "run":
        tilestream("import", folder, "--out", folder := tmp_path / "imported")
    assert tilestream("tile", slide, "--out", tmp_path / "run", "--coords-from", folder, "--images").status == 0
    np.testing.assert_array_equal(ts.open_run(tmp_path / "run").coords("a"), COORDS)
    size = {"trident": 256, "clam": 128}.get(source, 224)
    expected = Image.fromarray(openslide_region(slide, 1024, 1024, 512, 512)).resize(
        (size, size), Image.Resampling.BILINEAR
    )
    assert np.abs(np.asarray(Image.open(tmp_path / "run/tiles/a/1024_1024.png"), int) - expected).mean() <= 3 * (
        size == 128
    )
    assert "1 already" in tilestream("tile", slide, "--out", tmp_path / "run", "--coords-from", folder, "--images").out


def test_given_tiles_that_overhang_the_slide_are_white_there(device, tmp_path, tissue):
    path = write_encoded(tmp_path / "a.tif", tissue.shape, map(jpeg, tiles_of(tissue)))
    coords = np.array([[960, 650], [-30, -10], [1000, 300], [5000, 5000], [100, 100]])
    images, _, _ = collect(path, size=64, max_background=1, tiles_of=lambda _: (coords, 64), device=device)
    np.testing.assert_array_equal(images, [openslide_region(path, x, y, 64, 64) for x, y in coords.tolist()])


@pytest.mark.parametrize(
    ("flags", "slide_mpp", "side", "size"),
    [
        (["trident"], 0.2325, 512, 256),
        (["trident"], 0.31, 256, 256),
        (["trident", "--mpp", 1, "--size", 128], 0.28, 512, 128),
        (["clam"], 0.25, 256, 256),
        (["stamp"], 0.55, 465, 224),
    ],
)
def test_presets_cut_as_their_tools_do(tmp_path, scene, flags, slide_mpp, side, size):
    tilestream("tile", write_slide(tmp_path / "a.svs", scene, slide_mpp), "--out", tmp_path / "run", "--preset", *flags)
    run = ts.open_run(tmp_path / "run")
    assert (run.slides.tile_side[0], run.info["settings"]["size"]) == (side, size)
    assert not (run.coords("a") % side).any()


@pytest.mark.parametrize("flags", [["--preset", "stamp"], ["--preset", "trident", "--pooling", "cls+mean"]])
def test_pooling(tmp_path, slide_file, flags):
    torch.manual_seed(0)
    save_file((model := timm.create_model("test_vit").eval()).state_dict(), weights := tmp_path / "vit.safetensors")
    tilestream("embed", slide_file, "--out", tmp_path / "run", "--encoder", "test_vit", "--weights", weights, *flags)
    run = ts.open_run(tmp_path / "run")
    (x, y), side = run.coords("scene")[1].tolist(), int(run.slides.tile_side[0])
    tile = Image.fromarray(openslide_region(slide_file, x, y, side, side)).resize((160, 160), Image.Resampling.BICUBIC)
    with torch.no_grad():
        tokens = model.forward_features((torch.tensor(np.array(tile)) / 127.5 - 1).permute(2, 0, 1)[None])[0]
    expected = torch.cat([tokens[0], tokens[1:].mean(dim=0)]) if "cls+mean" in flags else tokens[0]
    np.testing.assert_allclose(run.features("scene")[1], expected, atol=0.02)


def test_clam_tiles_get_their_true_side_and_pixel_size(tmp_path, embedded):
    tilestream("export", embedded.path, "--format", "clam", "--out", tmp_path / "ours")
    tilestream("import", tmp_path / "ours", "--out", tmp_path / "back", "--mpp", 0.5)
    assert ts.open_run(tmp_path / "back").slides.slide_mpp.tolist() == [0.25, 0.5]
    write_h5(tmp_path / "in" / "dense.h5", coords=COORDS, features=FEATURES)
    write_h5(tmp_path / "in" / "a-sparse.h5", coords=[[0, 0], [4096, 0]], features=FEATURES[:2])
    tilestream("import", tmp_path / "in", "--out", tmp_path / "run", "--mpp", 0.5)
    assert ts.open_run(tmp_path / "run").slides.tile_side.tolist() == [512, 512]


def test_tiles_of_another_scan_are_refused(tmp_path, tissue):
    slide, folder = write_slide(tmp_path / "a.svs", tissue, 0.25), foreign(tmp_path / "in", "trident")
    for command in (["import", folder, "--slides", slide], ["tile", slide, "--coords-from", folder]):
        assert "a 1600 x 1300 px scan, not 1000 x 700" in tilestream(*command, "--out", tmp_path / command[0]).err


@pytest.mark.parametrize("tool", ["trident", "clam", "stamp"])
def test_a_filters_training_slides_are_known_after_export_and_import(tmp_path, embedded, monkeypatch, tool):
    with monkeypatch.context() as patch:
        patch.setattr(type(embedded), "seen_by_filter", lambda run, slide_id: slide_id == "007")
        assert tilestream("export", embedded.path, "--format", tool, "--out", tmp_path / tool).status == 0
    assert tilestream("import", tmp_path / tool, "--out", tmp_path / "run", "--slide-mpp", 0.25).status == 0
    run = ts.open_run(tmp_path / "run")
    assert [slide for slide in run.slides.slide_id if run.seen_by_filter(slide)] == ["007"]


@pytest.mark.parametrize("is_frame", [False, True])
def test_coords_from_takes_a_table_in_its_order(tmp_path, scene, is_frame, capsys):
    slides = [write_slide(tmp_path / f"{name}.svs", scene, 0.25) for name in ("007", "unlisted")]
    coords = np.array([[700, 611], [3, 5], [1000, 64]])
    frame = pd.DataFrame({"slide_id": ["007"] * 3 + ["absent"], "x": [*coords[:, 0], 0], "y": [*coords[:, 1], 0]})
    frame.to_csv(tmp_path / "tiles.csv", index=False)
    options = {"coords_from": frame if is_frame else str(tmp_path / "tiles.csv"), "images": True, "workers": 0}
    with pytest.warns(UserWarning, match="1 slide failed"):
        run = ts.tile(slides, tmp_path / "run", size=64, mpp=0.25, **options)
    assert "not given (1): absent" in capsys.readouterr().err and "has no row" in run.record("unlisted")["reason"]
    np.testing.assert_array_equal(run.coords("007"), coords)
    for x, y in coords.tolist():
        saved = Image.open(run.path / f"tiles/007/{x}_{y}.png")
        np.testing.assert_array_equal(saved, openslide_region(slides[0], x, y, 64, 64))
    assert "1 already" in ts.tile(slides[0], run, size=64, mpp=0.25, **options).summary()
    with pytest.raises(ts.InputError, match=r"`mpp=0.25` \(now 0.5\)"):
        ts.tile(slides[0], run, size=64, **options)
    assert ts.tile(slides[0], tmp_path / "20x", size=64, **options).record("007")["tile_side"] == 128


def test_the_jobs_take_runs_and_data_frames_from_python(tmp_path, embedded):
    keep = pd.DataFrame(embedded.coords("007")[1:3], columns=["x", "y"]).assign(slide_id="007")
    keep.to_csv(tmp_path / "keep.csv", index=False)
    selected = ts.select(embedded, str(tmp_path / "selected"), keep=str(tmp_path / "keep.csv"))
    np.testing.assert_array_equal(selected.features("007"), embedded.features("007")[1:3])
    exported = ts.export(embedded, tmp_path / "clam", format="clam", keep=keep)
    with pytest.raises(ts.InputError, match="`slide_mpp`"):
        ts.import_features(exported.path, tmp_path / "back")
    back = ts.import_features(exported.path, tmp_path / "back", slides=embedded.slides[["path"]])
    np.testing.assert_array_equal(back.features("007"), selected.features("007"))

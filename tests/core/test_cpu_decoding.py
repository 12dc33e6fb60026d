"""A GPU on which our kernels cannot run. PyTorch's meta device stands in for it where there is no GPU."""

import sys

import pytest
import torch

import tilestream as ts
from tilestream.core.devices import Device
from tilestream.embedding import stream_config
from tilestream.embedding.workers import worker
from tilestream.encoders.encoder import Encoder

GPU = Device(torch.device("cuda:0" if torch.cuda.is_available() else "meta"), kernels=False)


@pytest.fixture
def uploads(monkeypatch):
    """The tensors that were sent to `GPU`. A meta tensor has no values to compare."""
    sent, upload = [], Device.upload

    def recording(device, tensor):
        if device == GPU:
            sent.append(tensor.clone())
        return upload(device, tensor)

    monkeypatch.setattr(Device, "upload", recording)
    return sent


@pytest.mark.parametrize("sampler", [None, ts.UniformSampler(steps=2)])
def test_a_stream_decodes_on_the_cpu_and_delivers_on_the_gpu(slide_file, uploads, sampler):
    options = {"stain": "vahadane", "sampler": sampler, "batch_size": 8}
    stream = ts.TileStream(slide_file, device=GPU, **options)
    assert {batch.images.device for batch in stream} == {GPU.memory}
    assert stream.reports[0].decoder == "cpu-jpeg"
    expected = [batch.images for batch in ts.TileStream(slide_file, device="cpu", **options)]
    assert torch.equal(torch.cat(uploads), torch.cat(expected))


def test_views_and_events_arrive_on_the_gpu(slide_file):
    events = ts.TileStream(slide_file, device=GPU).events()
    assert {event.images.device for event in events if isinstance(event, ts.Batch)} == {GPU.memory}
    pytest.importorskip("nvidia.dali")
    (batch,) = ts.TileStream(slide_file, device=GPU, views=ts.Views(ts.moco_views()))
    assert [view.device for view in batch.views] == [GPU.memory] * 2


def test_a_region_arrives_on_the_gpu(slide_file, uploads):
    slide = ts.open_slide(slide_file)
    assert slide.read(700, 600, 300, 200, device=GPU).device == GPU.memory
    assert torch.equal(torch.cat(uploads), slide.read(700, 600, 300, 200))


def test_embed_gives_the_gpu_to_the_encoder_and_decodes_on_the_cpu(slide_file, tmp_path, monkeypatch):
    devices = []

    def encoder(settings, device):
        devices.append(device)
        return Encoder(settings, device if device.is_cuda else device.for_decoding)

    monkeypatch.setattr(worker, "resolve_device", lambda *_, **__: GPU)
    monkeypatch.setattr(stream_config, "Encoder", encoder)
    run = ts.embed(slide_file, tmp_path / "run", "tilestream.demo.encoder:small", workers=0, quiet=True)
    assert devices == [GPU]
    assert len(run.features("scene")) == sum(map(len, ts.TileStream(slide_file, device="cpu")))


def test_a_missing_dali_or_cucim_names_the_extra(slide_file, monkeypatch):
    monkeypatch.setitem(sys.modules, "nvidia.dali", None)
    monkeypatch.setitem(sys.modules, "cucim", None)
    for use in (
        lambda: ts.Views(ts.moco_views()),
        lambda: ts.open_slide(slide_file, reader="cucim"),
        lambda: ts.pretrain("slides that are never listed", out="never made"),
    ):
        with pytest.raises(ts.InputError, match=r"pip install 'cucim-cu1[23].* 'nvidia-dali-cuda1[23]0"):
            use()

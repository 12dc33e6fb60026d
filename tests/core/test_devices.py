import torch

from tilestream.core.devices import Device, DeviceTimer, Download, GraphedFunction


def test_values_survive_a_round_trip_through_other_streams(torch_device):
    device, values = Device.of(torch_device), torch.arange(1000.0)
    with device.side_stream(lane=0):
        uploaded = device.upload(values)
    with DeviceTimer(device) as timer, device.forked_stream() as join:
        doubled = 2 * uploaded
    join()
    assert torch.equal(Download(doubled).result(), 2 * values)
    assert timer.idle_seconds() >= 0


def test_a_graphed_function_follows_its_inputs(torch_device):
    square = GraphedFunction(lambda inputs: inputs[0] ** 2, Device.of(torch_device))
    results = [square([torch.tensor(float(number), device=torch_device)]).item() for number in range(8)]
    assert results == [number**2 for number in range(8)]

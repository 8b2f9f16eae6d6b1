"""Transitions from a device into a store, and back onto it."""

import torch

import replaysvc
from replaysvc_client.torch import TransitionStream


def test_tensors_that_the_device_goes_on_changing_come_back_as_they_were(tmp_path, device):
    with replaysvc.open(tmp_path) as client:
        data = client.dataset("train")
        obs, no = torch.arange(64.0, device=device) * 1000, torch.zeros(64, device=device).bool()
        with data.writer() as writer:
            for _ in range(100):
                if device.type == "cuda":
                    torch.cuda._sleep(1_000_000)
                writer.add_transitions({"x": obs}, -obs, obs, {"x": obs + 1}, no, no)
                obs += 1
        assert (data.info().episodes, data.info().steps) == (64, 6400)
        with TransitionStream(data, 256, device=device, obs=["x"]) as stream:
            batch = next(iter(stream))
        x = batch["obs"]["x"]
        assert x.device.type == device.type
        found = [batch["action"], batch["return"], batch["next_obs"]["x"]]
        torch.testing.assert_close(found, [-x, x, x + 1], rtol=0, atol=0)

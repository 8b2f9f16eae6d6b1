import pytest
import torch

import replaysvc


@pytest.fixture(autouse=True)
def seeded_torch():
    """Seeded, and on one thread: more only slow down models this small."""
    threads = torch.get_num_threads()
    torch.set_num_threads(1)
    torch.manual_seed(0)
    yield
    torch.set_num_threads(threads)


@pytest.fixture
def embedded(tmp_path):
    with replaysvc.open(tmp_path / "store") as client:
        yield client

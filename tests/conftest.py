from pathlib import Path

import pytest
import torch
import torch._dynamo

from tests.pool import Pool

SHARED = Path(__file__).resolve().parents[2] / "shared"

# A process with no OpenMP threads is safe to fork.
torch.set_num_threads(1)


@pytest.fixture(scope="session")
def pool():
    return Pool()


@pytest.fixture(scope="session")
def gpu_pool():
    if not torch.cuda.is_available():
        pytest.skip("needs a GPU")
    return Pool(gpus=True)


@pytest.fixture(scope="session")
def shared():
    if not SHARED.is_dir():
        pytest.skip("needs the data folder ../shared, which is not part of the repository")
    return SHARED

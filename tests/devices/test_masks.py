import random

import pytest

from pytest_gpubench.devices.masks import select

UUIDS = ["GPU-a1", "GPU-a2", "GPU-b1", "GPU-c1"]


@pytest.mark.parametrize(
    ("mask", "positions"),
    [
        (None, (0, 1, 2, 3)),
        ("", ()),
        ("-1", ()),
        ("2, 0", (2, 0)),
        ("0,2,-1,1", (0, 2)),
        ("1,9,0", (1,)),
        ("1gpu,2x", (1, 2)),
        ("1,1", ()),
        ("GPU-b,GPU-a2", (2, 1)),
        ("GPU-c,GPU-a,GPU-b", (3,)),
        ("GPU-b,0", (2,)),
        ("0,GPU-b", (0,)),
        ("NoDevFiles", ()),
    ],
)
def test_a_mask_reads_as_the_driver_reads_it(mask, positions):
    assert select(mask, UUIDS).positions == positions


def test_random_masks_read_as_torch_reads_them(monkeypatch):
    import torch

    generator = random.Random(0)
    for _ in range(2000):
        words = generator.choices(
            ["0", "1", "2", "3", " 2", "-1", "1x", "x", ""], k=generator.randint(1, 5)
        )
        monkeypatch.setenv("CUDA_VISIBLE_DEVICES", mask := ",".join(words))
        assert list(select(mask, UUIDS).positions) == torch.cuda._parse_visible_devices(), mask


def test_no_text_selects_a_device_twice_or_one_that_is_not_there():
    generator = random.Random(1)
    parts = [*"0123459,,,- ", "GPU-", "MIG-", "a", "b1", "²", "9" * 5000]
    for _ in range(3000):
        positions = select("".join(generator.choices(parts, k=6)), UUIDS).positions
        assert len(set(positions)) == len(positions)
        assert set(positions) <= {0, 1, 2, 3}

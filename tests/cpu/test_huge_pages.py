"""Packed weights share pages, and nothing else."""

import gc
import threading

import psutil
import pytest
import torch

from cubek.kernels.cpu import huge_pages

pytestmark = pytest.mark.torch

MIB = 2**20


def test_each_has_its_own_aligned_memory_and_storage():
    counts = [1, 33, MIB // 2 - 1, 7, MIB // 2, 3 * MIB + 5, *[400_000] * 24]
    held = [huge_pages.empty(count, torch.int32).fill_(at) for at, count in enumerate(counts)]
    for at, (tensor, count) in enumerate(zip(held, counts, strict=True)):
        assert tensor.untyped_storage().nbytes() == 4 * count and tensor.data_ptr() % 64 == 0
        assert torch.equal(tensor, torch.full((count,), at, dtype=torch.int32))


@pytest.mark.parametrize("size", [MIB + 64, 2 * MIB + 64])
def test_they_take_little_more_than_their_size_and_give_it_back(size):
    def resident():
        return psutil.Process().memory_info().rss

    def fill():  # on a thread of its own, which starts with no room and leaves none
        held.extend(huge_pages.empty(size, torch.uint8).fill_(1) for _ in range(60))

    held, before = [], resident()
    (thread := threading.Thread(target=fill)).start()
    thread.join()
    gc.collect()
    full = resident()
    assert full - before < 1.15 * 60 * size
    held.clear()
    assert full - resident() > 0.95 * 60 * size

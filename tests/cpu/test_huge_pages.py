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


def test_a_weight_keeps_its_values_while_any_view_lives_and_its_neighbours_go():
    held = [huge_pages.empty(5000, torch.int32).fill_(at)[1:].view(-1) for at in range(9)]
    del held[::2]
    gc.collect()
    assert [each.unique().tolist() for each in held] == [[1], [3], [5], [7]]


def resident():
    return psutil.Process().memory_info().rss


@pytest.mark.parametrize("size", [MIB + 64, 2 * MIB + 64])
def test_they_take_little_more_than_their_size_and_each_gives_its_own_back(size):
    gc.collect()
    huge_pages.trim_heap()
    before = resident()
    held = [huge_pages.empty(size, torch.uint8).fill_(1) for _ in range(60)]
    full = resident()
    assert full - before < 1.15 * 60 * size
    held = held[::10]
    assert full - resident() > 0.95 * 54 * size


def test_threads_fill_the_same_pages():
    held = []
    for _ in range(20):
        thread = threading.Thread(target=lambda: held.append(huge_pages.empty(99, torch.uint8)))
        thread.start()
        thread.join()
    assert len({each.data_ptr() // (2 * MIB) for each in held}) <= 2

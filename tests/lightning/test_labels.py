import pytest
import torch
from torch.utils.data import (
    BatchSampler,
    DataLoader,
    Dataset,
    IterableDataset,
    RandomSampler,
    SubsetRandomSampler,
    TensorDataset,
    WeightedRandomSampler,
)

from circe_torch.lightning import sample_labels


class Counting(Dataset):
    """Row i has the target i, and loading it draws a random number, as augmentation does."""

    def __init__(self, rows):
        self.rows, self.loaded = rows, 0

    def __len__(self):
        return self.rows

    def __getitem__(self, index):
        self.loaded += 1
        return torch.rand(2), index, -index


def test_only_the_rows_needed_are_loaded_from_all_over_a_sorted_set():
    data = Counting(10_000)
    nuisance, target = sample_labels(DataLoader(data, batch_size=10), rows=300)
    assert data.loaded == len(target) == 300
    assert torch.equal(nuisance, -target)
    assert target.min() < 2_000 < 8_000 < target.max()


def test_no_generator_is_advanced():
    generator = torch.Generator().manual_seed(0)
    before = torch.get_rng_state(), generator.get_state()
    sample_labels(DataLoader(Counting(100), batch_size=10, shuffle=True, generator=generator))
    assert torch.equal(torch.get_rng_state(), before[0])
    assert torch.equal(generator.get_state(), before[1])


def test_rows_that_the_sampler_holds_out_stay_out():
    loader = DataLoader(Counting(100), batch_size=8, sampler=SubsetRandomSampler(range(50, 80)))
    assert sorted(sample_labels(loader)[1].tolist()) == list(range(50, 80))


def test_a_reweighting_is_respected():
    sampler = WeightedRandomSampler([9.0, 1.0], 2000, generator=torch.Generator().manual_seed(0))
    _, target = sample_labels(DataLoader(Counting(2), batch_size=100, sampler=sampler))
    assert target.float().mean() == pytest.approx(0.1, abs=0.03)


def test_a_data_set_that_gives_whole_batches():
    data = TensorDataset(*[torch.arange(100)] * 3)
    loader = DataLoader(data, batch_size=None, sampler=BatchSampler(RandomSampler(data), 10, False))
    assert len(sample_labels(loader, rows=35)[1].unique()) == 40


def test_an_endless_stream_is_cut_off():
    class Endless(IterableDataset):
        def __iter__(self):
            while True:
                yield torch.zeros(1), 0, "a"

    assert sample_labels(DataLoader(Endless(), batch_size=10), rows=50)[0] == ["a"] * 50


def test_a_loader_that_would_be_used_up_is_refused():
    with pytest.raises(ValueError, match=r"read twice; call penalty\.fit"):
        sample_labels(iter(DataLoader(Counting(10))))

"""The loaders of dSprites and Extended Yale B, on small files in the same formats."""

import itertools

import numpy as np
import pytest
import torch
from circe_torch.experiments.data.paper import dsprites, yale_b
from circe_torch.experiments.models import ResNet18
from PIL import Image


@pytest.fixture(scope="module")
def archive(tmp_path_factory):
    """Two shapes at each position, each one pixel at (16 + y, 16 + x)."""
    classes = np.array(list(itertools.product([0], [0, 1], [0], [0], range(32), range(32))))
    images = np.zeros((len(classes), 64, 64), np.uint8)
    images[np.arange(len(classes)), 16 + classes[:, 5], 16 + classes[:, 4]] = 1
    path = tmp_path_factory.mktemp("dsprites") / "sprites.npz"
    np.savez_compressed(path, imgs=images, latents_classes=classes, latents_values=classes / 31)
    return str(path)


def positions(rows):
    pixel = rows.inputs.flatten(1).argmax(1)
    return (pixel % 64 - 15).float(), (pixel // 64 - 15).float()


@pytest.mark.parametrize("shortcut", ["linear", "tricky", "cone"])
def test_dsprites_plants_the_papers_shortcuts(archive, shortcut):
    task = dsprites(archive, shortcut, noise=0)
    x, y = positions(task.train)
    torch.testing.assert_close(task.train.target, (y - 16.5) / torch.arange(32.0).std(correction=0))
    if shortcut == "tricky":
        torch.testing.assert_close(x, y + task.train.nuisance**2)
        assert task.train.nuisance.mean().abs() < 0.15
    else:
        assert torch.equal(task.train.nuisance, x)
        miss = {"linear": (x - y).abs() / 5, "cone": ((x - y / 2).abs() - y**2 / 64).abs()}
        assert miss[shortcut].max() < 1
    assert torch.corrcoef(torch.stack(positions(task.shifted)))[0, 1].abs() < 0.15


def test_dsprites_moves_images_only_vertically(archive):
    still, moved = dsprites(archive, noise=0).train, dsprites(archive).train
    (x, y), (moved_x, moved_y) = positions(still), positions(moved)
    assert torch.equal(x, moved_x)
    assert (moved_y - y).std() == pytest.approx(4, abs=0.3)
    assert ResNet18((1, 64, 64), 1)(moved.inputs[:2]).shape == (2, 1)


@pytest.fixture(scope="module")
def faces(tmp_path_factory):
    """Each image is one shade, which tells its person and pose."""
    folder = tmp_path_factory.mktemp("yale")
    for person, pose, azimuth in itertools.product(range(5), range(9), range(-130, 131, 20)):
        subject = folder / f"yaleB{11 + person}"
        subject.mkdir(exist_ok=True)
        image = Image.new("L", (8, 6), 10 * person + pose)
        image.save(subject / f"{subject.name}_P{pose:02}A{azimuth:+04}E-10.pgm")
        image.save(subject / f"{subject.name}_P{pose:02}_Ambient.pgm")
    return str(folder)


def test_yale_b_ties_the_light_to_the_pose_and_keeps_people_apart(faces):
    task = yale_b(faces, noise=0, size=4)
    assert task.input_shape == (1, 4, 4)
    people = [
        set((rows.inputs // 10).unique().tolist())
        for rows in (task.train, task.validation, task.test)
    ]
    assert sorted(itertools.chain(*people)) == [0, 1, 2, 3, 4]
    pose = (task.train.inputs[:, 0, 0, 0] % 10).float()
    torch.testing.assert_close(task.train.target, (pose - 4) / torch.arange(9.0).std(correction=0))
    light = 4.5 * (task.train.nuisance / 130 + 1)
    assert ((light - pose / 2).abs() - pose**2 / 18).abs().max() < 1


def test_yale_b_shows_a_nearby_pose(faces):
    rows = yale_b(faces, size=4).train
    shown = (rows.inputs[:, 0, 0, 0] % 10).float()
    assert 0.5 < torch.corrcoef(torch.stack([shown, rows.target]))[0, 1] < 0.95


def test_the_cropped_yale_b_is_refused(tmp_path):
    for person in range(5):
        Image.new("L", (8, 6)).save(tmp_path / f"yaleB{person:02}_P00A+005E-10.pgm")
    with pytest.raises(ValueError, match="one pose only"):
        yale_b(str(tmp_path))


@pytest.mark.parametrize("load", [dsprites, yale_b])
def test_a_missing_copy_is_asked_for(load, tmp_path, monkeypatch):
    monkeypatch.setenv("CIRCE_DATA_DIR", str(tmp_path))
    with pytest.raises(FileNotFoundError, match=f"Put your copy at {tmp_path}"):
        load()

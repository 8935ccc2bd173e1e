"""A state dict goes wherever a flat dict of tensors goes."""

import copy
import io
from dataclasses import dataclass

import pytest
import safetensors.torch
import torch
import torch.distributed.checkpoint as dcp
from stored_cases import CASES, NOISE, NUMBER, fitted, use
from torch.distributed.checkpoint.state_dict import get_model_state_dict, set_model_state_dict

from circe_torch import CIRCE, KCI, ConditionalMeanEmbedding
from circe_torch.kernels import Gaussian, Kernel
from circe_torch.state import storage


def through_safetensors(module, blank, folder):
    safetensors.torch.save_model(module, folder / "model.safetensors")
    safetensors.torch.load_model(blank, folder / "model.safetensors")


def through_distributed_checkpoint(module, blank, folder):
    dcp.save({"model": get_model_state_dict(module)}, checkpoint_id=folder, no_dist=True)
    state = {"model": get_model_state_dict(blank)}
    dcp.load(state, checkpoint_id=folder, no_dist=True)
    set_model_state_dict(blank, state["model"])


def through_weights_only(module, blank, folder):
    file = io.BytesIO()
    torch.save(copy.deepcopy(module.state_dict()), file)
    blank.load_state_dict(torch.load(io.BytesIO(file.getvalue()), weights_only=True))


def through_clones(module, blank, folder):
    blank.load_state_dict({key: value.clone() for key, value in module.state_dict().items()})


@pytest.mark.parametrize("name", CASES)
def test_a_blank_module_takes_over_by_every_route(name, tmp_path):
    make, nuisance, given = CASES[name]
    module = fitted(name)
    assert module.state_dict().keys() == make().state_dict().keys()
    for route in (
        through_safetensors,
        through_distributed_checkpoint,
        through_weights_only,
        through_clones,
    ):
        route(module, blank := make(), tmp_path)
        assert use(blank, nuisance, given) == pytest.approx(use(module, nuisance, given), rel=1e-9)


def test_a_cast_does_no_harm_and_damage_is_named():
    module, blank = fitted("kci"), KCI()
    blank.load_state_dict({key: value.bfloat16() for key, value in module.state_dict().items()})
    assert use(blank, *CASES["kci"][1:]) == use(module, *CASES["kci"][1:])
    with pytest.raises(ValueError, match="damaged"):
        blank.load_state_dict({key: value // 2 for key, value in module.state_dict().items()})


def test_a_newer_format_is_refused(monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr(storage, "FORMAT_VERSION", storage.FORMAT_VERSION + 1)
        state = ConditionalMeanEmbedding().state_dict()
    with pytest.raises(ValueError, match="upgrade circe_torch"):
        ConditionalMeanEmbedding().load_state_dict(state)


@dataclass(frozen=True)
class Cauchy(Kernel):
    scale: object = None

    def gram(self, x, y):
        return 1 / (1 + (torch.cdist(x, y) / self.scale).square())

    def fit(self, values):
        return Cauchy(values.std())


class Narrow(Gaussian):
    def profile(self, distances):
        return super().profile(4 * distances)


@pytest.mark.parametrize("kind", [Cauchy, Narrow])
def test_a_users_kernel_is_saved_with_what_it_fitted(kind, tmp_path):
    module, blank = (CIRCE(nuisance_kernel=kind(), given_kernel=kind()) for _ in range(2))
    through_safetensors(module.fit(NOISE, given=3 * NUMBER), blank, tmp_path)
    assert use(blank, NOISE, 3 * NUMBER) == pytest.approx(use(module, NOISE, 3 * NUMBER), rel=1e-9)

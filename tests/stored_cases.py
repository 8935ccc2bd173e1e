"""Objects whose stored state must open in every later version.

When a format version is raised, `python tests/stored_cases.py` writes its files beside the old.
"""

from pathlib import Path

import torch
from torch import nn

from circe_torch import CIRCE, GCM, HSCIC, KCI, AutoWeight, ConditionalMeanEmbedding, FairnessModule
from circe_torch.kernels import Delta, Gaussian, Laplace, Linear, Matern
from circe_torch.state import FORMAT_VERSION
from circe_torch.testing import SequentialTest

STORED = Path(__file__).parent / "stored"

_steps = torch.arange(640, dtype=torch.float64)
NUMBER, NOISE, CLASS = _steps.sin(), (_steps**2).cos(), (_steps % 3).long()
WORD = ["no" if value < 0 else "yes" for value in NOISE + NUMBER]
MIXED = {"number": NUMBER, "class": CLASS}
COMPOSITE = 2 * Laplace().on(0) * Delta().on(1) + Linear()

# For each name: a blank object, its nuisance, and what is given.
CASES = {
    "auto_weight": (lambda: AutoWeight(CIRCE()), NUMBER + NOISE, NUMBER),
    "kci": (KCI, WORD, CLASS),
    "gcm": (GCM, WORD, MIXED),
    "hscic": (lambda: HSCIC(nuisance_kernel=Matern(), given_kernel=COMPOSITE), NOISE, MIXED),
    "embedding": (lambda: ConditionalMeanEmbedding(Gaussian(2.0), Gaussian(1.0)), NOISE, NUMBER),
    "sequential": (SequentialTest, NOISE, None),
    "sequential_by_class": (lambda: SequentialTest(payoff="rank", bet="mixture"), WORD, CLASS),
}


def use(module, nuisance, given):
    """A number that depends on all of the state."""
    features = NOISE + (3 * _steps).sin()
    if isinstance(module, SequentialTest):
        return module.update(features, nuisance, given=given).history[1][-1].item()
    if isinstance(module, ConditionalMeanEmbedding):
        return module.residual_gram(nuisance, given=given).norm().item()
    value = module(features.requires_grad_(), nuisance, given=given)
    return (value + torch.autograd.grad(value, features)[0].norm()).item()


def fitted(name):
    """A case's object, fitted and used once."""
    make, nuisance, given = CASES[name]
    module = make()
    if not isinstance(module, SequentialTest):
        module.fit(_head(nuisance), given=_head(given))
    use(module, nuisance, given)
    return module


def write(folder):
    from lightning_setups import shortcut_loader, trainer

    folder.mkdir()
    states = {}
    for name, (_, nuisance, given) in CASES.items():
        module = fitted(name)
        states[name] = {"state": module.state_dict(), "next": use(module, nuisance, given)}
    torch.save(states, folder / "states.pt")
    runner = trainer()
    runner.fit(FairnessModule(nn.Linear(2, 1), task="binary"), shortcut_loader("binary"))
    runner.save_checkpoint(folder / "lightning.ckpt")


def _head(data):
    return {key: _head(item) for key, item in data.items()} if isinstance(data, dict) else data[:30]


if __name__ == "__main__":
    write(STORED / f"v{FORMAT_VERSION}")

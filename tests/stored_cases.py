"""Objects whose stored state must open in every later version.

When a format version is raised, `python tests/stored_cases.py` writes its files beside the old.
"""

import contextlib
import shutil
import subprocess
import tempfile
from pathlib import Path

import pandas as pd
import torch
from torch import nn

from circe_torch import (
    CIRCE,
    GCM,
    HSCIC,
    HSIC,
    KCI,
    AutoWeight,
    ConditionalMeanEmbedding,
    FairnessModule,
    InvariantHead,
    Recipe,
    predict,
)
from circe_torch.kernels import Delta, Gaussian, Laplace, Linear, Matern
from circe_torch.state import FORMAT_VERSION
from circe_torch.testing import SequentialTest

STORED = Path(__file__).resolve().parent / "stored"

_steps = torch.arange(640, dtype=torch.float64)
NUMBER, NOISE, CLASS = _steps.sin(), (_steps**2).cos(), (_steps % 3).long()
WORD = ["no" if value < 0 else "yes" for value in NOISE + NUMBER]
MIXED = {"number": NUMBER, "class": CLASS}
CODE = 101 + (NOISE * 7).round().long()
FEATURES = NOISE + (3 * _steps).sin()
FRAME = pd.DataFrame({"x": FEATURES, "number": NUMBER, "word": WORD, "class": CLASS})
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
SINCE_FORMAT_2 = {
    "auto_weight_on_labels": (lambda: AutoWeight(CIRCE()), WORD, CLASS),
    "hsic_on_codes": (HSIC, CODE, None),
    "head": (lambda: InvariantHead(task="binary"), CLASS, (FEATURES + NUMBER > 0).long()),
    "recipe": (lambda: Recipe(task="multiclass", penalty=CIRCE(), offset=True), NOISE, CLASS),
    "sequential_by_coco": (lambda: SequentialTest(payoff="coco"), WORD, CLASS),
}
CASES |= SINCE_FORMAT_2


def use(module, nuisance, given):
    """A number that depends on all of the state."""
    features = FEATURES.clone()
    if isinstance(module, InvariantHead):
        return module(FRAME[["x", "word"]]).norm().item()
    if isinstance(module, Recipe):
        return module(torch.stack([features, NUMBER, NOISE], 1), given, nuisance).item()
    if isinstance(module, SequentialTest):
        return module.update(features, nuisance, given=given).history[1][-1].item()
    if isinstance(module, ConditionalMeanEmbedding):
        return module.residual_gram(nuisance, given=given).norm().item()
    value = module(features.requires_grad_(), nuisance, given=given)
    return (value + torch.autograd.grad(value, features)[0].norm()).item()


def readings(module, nuisance, given):
    """Numbers that the state fixes. How `AutoWeight` pushes next may improve between versions."""
    if isinstance(module, AutoWeight):
        return [module.dependence.item(), module.push.item(), use(module.eval(), nuisance, given)]
    return use(module, nuisance, given)


def fitted(name):
    """A case's object, fitted and used once."""
    make, nuisance, given = CASES[name]
    module = make()
    if isinstance(module, InvariantHead):
        module.fit(FRAME[["x", "word"]], nuisance, given=given)
    elif isinstance(module, Recipe):
        module.fit(nuisance, given=given, network=nn.Linear(1, 3))
    elif name == "hsic_on_codes":
        module.fit(nuisance)
    elif not isinstance(module, SequentialTest):
        module.fit(_head(nuisance), given=_head(given))
    use(module, nuisance, given)
    return module


def write(folder):
    from lightning_setups import shortcut_loader, trainer

    folder.mkdir()
    states = {}
    for name, (_, nuisance, given) in CASES.items():
        module = fitted(name)
        states[name] = {"state": module.state_dict(), "next": readings(module, nuisance, given)}
    torch.save(states, folder / "states.pt")
    runner = trainer()
    runner.fit(FairnessModule(nn.Linear(2, 1), task="binary"), shortcut_loader("binary"))
    runner.save_checkpoint(folder / "lightning.ckpt")
    write_job(folder)


def write_job(folder):
    """A table job's results and model, and what that model predicts."""
    command = "circe-run experiment=table method=circe data.path=rows.csv data.target=word"
    command += " data.nuisance=class model.hidden=[4] trainer.max_steps=200 wandb.mode=disabled"
    with tempfile.TemporaryDirectory() as scratch, contextlib.chdir(scratch):
        FRAME.to_csv("rows.csv", index=False)
        subprocess.run([*command.split(), "hydra.run.dir=job"], check=True)
        for name in "results.json", "model.json", "model.safetensors":
            shutil.copyfile(Path("job", name), folder / name)
    predict(folder, FRAME[:20]).to_csv(folder / "scored.csv", index=False)


def _head(data):
    return {key: _head(item) for key, item in data.items()} if isinstance(data, dict) else data[:30]


if __name__ == "__main__":
    write(STORED / f"v{FORMAT_VERSION}")

"""Every shipped config composes, passes the checks and builds what it names."""

import inspect
from importlib.resources import files

import pytest
import torch
from circe_torch.experiments.settings import SettingsError, check_settings
from hydra import compose, initialize_config_module
from hydra.core.hydra_config import HydraConfig
from hydra.utils import get_object, instantiate
from lightning.pytorch import Trainer
from omegaconf import OmegaConf, open_dict

NEEDED = {
    "table": ["data.path=rows.csv", "data.target=y", "data.nuisance=z"],
    "custom": ["data._target_=circe_torch.experiments.data.synthetic.tabular"],
}


def choices(group):
    paths = (files("circe_torch.configs") / group).iterdir()
    return sorted(path.name.removesuffix(".yaml") for path in paths)


def load(*overrides):
    with initialize_config_module("circe_torch.configs", version_base="1.3"):
        config = compose("config", list(overrides), return_hydra_config=True)
    HydraConfig.instance().set_config(config)
    with open_dict(config):
        del config["hydra"]
    OmegaConf.resolve(config)
    return config


@pytest.mark.parametrize("name", choices("experiment"))
def test_an_experiment_passes_only_what_its_function_takes(name):
    config = load(f"experiment={name}", *NEEDED.get(name, []))
    check_settings(config)
    call = instantiate(config.get("study") or config.data, _partial_=True)
    inspect.signature(call.func).bind(**call.keywords)
    assert config.experiment == name


@pytest.mark.parametrize("name", choices("model"))
def test_a_model_maps_images_to_outputs(name):
    network = instantiate(load(f"model={name}").model, _partial_=True)((3, 8, 8), 5)
    assert network(torch.rand(2, 3, 8, 8)).shape == (2, 5)


@pytest.mark.parametrize("name", choices("method"))
def test_a_method_names_something_that_exists(name):
    method = load(f"method={name}").method
    part = method.penalty or method.baseline
    assert (part is None) == (name in ("erm", "oracle"))
    assert part is None or issubclass(get_object(part._target_), torch.nn.Module)


@pytest.mark.parametrize("name", choices("trainer"))
def test_a_trainer_is_accepted_by_lightning(name):
    config = load(f"trainer={name}", "trainer.accelerator=cpu")
    check_settings(config)
    assert Trainer(**config.trainer, logger=False).num_devices == (2 if name == "ddp" else 1)


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        (["seed=one"], "seed must be an integer .* got 'one'"),
        (["method.weight=-1"], "method.weight must be auto or a number"),
        (["method.conditional=flase"], "method.conditional must be true or false; got 'flase'"),
        (["optimizer.learning_rate=1e-3x"], "optimizer.learning_rate must be a number"),
        (["trainer.max_steps=0"], "trainer.max_steps must be a positive integer"),
        (["trainer.devices=2"], "needs trainer=ddp"),
        (["model.hidden=64"], "model.hidden must be a list"),
        (["goal=fair"], "goal must be one of domain_shift, fairness"),
        (["method=adversarial", "method.weight=auto"], "must be a number for method=adversarial"),
        (["experiment=table", "data.path=a.csv"], r"needs data.nuisance=\.\.\. data.target="),
    ],
)
def test_a_senseless_value_is_named(overrides, message):
    with pytest.raises(SettingsError, match=message):
        check_settings(load(*overrides))

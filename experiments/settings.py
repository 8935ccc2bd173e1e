"""Checks on a job's settings, which run before PyTorch is imported."""

import math
from collections.abc import Callable
from typing import Any

from hydra.errors import CompactHydraException
from omegaconf import DictConfig, OmegaConf

Rule = tuple[str, Callable[[Any], bool]]


class SettingsError(CompactHydraException):
    """A mistake on the command line, which Hydra prints without a traceback."""


def _is_amount(value: Any) -> bool:
    return type(value) in (int, float) and 0 <= value < math.inf


def _is_count(value: Any) -> bool:
    return type(value) is int and value > 0


def _is_widths(value: Any) -> bool:
    return OmegaConf.is_list(value) and all(map(_is_count, value))


def _one_of(*choices: str) -> Rule:
    return f"one of {', '.join(choices)}", lambda value: value in choices


COUNT: Rule = "a positive integer", _is_count
WIDTHS: Rule = "a list of positive integers, like [64,32]", _is_widths
AMOUNT: Rule = "a number, at least 0", _is_amount
SWITCH: Rule = "true or false", lambda value: isinstance(value, bool)

# Values that would otherwise fail late, without their name, or not at all.
RULES: dict[str, Rule] = {
    "seed": ("an integer from 0 to 2³² − 1", lambda v: type(v) is int and 0 <= v < 2**32),
    "goal": _one_of("domain_shift", "fairness"),
    "batch_size": COUNT,
    "data.rows": COUNT,
    "data.held_out": COUNT,
    "data.size": COUNT,
    "data.noise": AMOUNT,
    "data.agreement": AMOUNT,
    "data.drop_missing": SWITCH,
    "method.weight": ("auto or a number, at least 0", lambda v: v == "auto" or _is_amount(v)),
    "method.tolerance": AMOUNT,
    "method.conditional": SWITCH,
    "method.oracle": SWITCH,
    "model.hidden": WIDTHS,
    "model.channels": WIDTHS,
    "model.pretrained": SWITCH,
    "optimizer.learning_rate": AMOUNT,
    "optimizer.weight_decay": AMOUNT,
    "trainer.max_steps": COUNT,
    "trainer.log_every_n_steps": COUNT,
    "trainer.enable_progress_bar": SWITCH,
    "audit.alpha": ("between 0 and 1", lambda value: _is_amount(value) and 0 < value < 1),
    "wandb.mode": _one_of("offline", "online", "disabled"),
}
METHOD_KEYS = (
    "name",
    "penalty",
    "baseline",
    "weight",
    "tolerance",
    "layer",
    "conditional",
    "oracle",
)


def check_value(config: DictConfig, key: str) -> None:
    absent = object()
    value = OmegaConf.select(config, key, default=absent)
    expected, holds = RULES[key]
    if value is not absent and not holds(value):
        raise SettingsError(f"{key} must be {expected}; got {value!r}")


def check_settings(config: DictConfig) -> None:
    """Raise a `SettingsError` that names the first missing or senseless value."""
    if missing := sorted(OmegaConf.missing_keys(config)):
        needed = " ".join(f"{key}=..." for key in missing)
        raise SettingsError(f"experiment={config.experiment} needs {needed}")
    for key in RULES:
        check_value(config, key)
    if "study" in config:
        return
    if config.method.baseline and config.method.weight == "auto":
        raise SettingsError(f"method.weight must be a number for method={config.method.name}")
    if unknown := [key for key in config.method if key not in METHOD_KEYS]:
        raise SettingsError(f"method.{unknown[0]} is not one of {', '.join(METHOD_KEYS)}")
    weighted = config.method.penalty or config.method.baseline
    if config.method.tolerance and weighted and config.method.weight != "auto":
        raise SettingsError("method.tolerance needs method.weight=auto")
    if config.trainer.devices != 1 and config.trainer.get("strategy") != "ddp_spawn":
        raise SettingsError(f"trainer.devices={config.trainer.devices} needs trainer=ddp")

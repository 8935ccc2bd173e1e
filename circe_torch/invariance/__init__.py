"""Invariance that holds on new rows, and not only on those that a penalty saw.

In reading order: `linear` fits cross-validated linear models, `shortcut` learns what the nuisance
says about the target, and `correction` removes the dependence that held-out rows show. `head` puts
the three together for frozen features, and `validation` for a network, which `recipe` trains.
"""

from circe_torch.invariance.head import InvariantHead
from circe_torch.invariance.recipe import Recipe
from circe_torch.invariance.tolerances import TradeOff, trade_off

__all__ = ["InvariantHead", "Recipe", "TradeOff", "trade_off"]

"""Each strategy is one class here and one template. A new one is added to `STRATEGIES`, and competes with the rest."""

from .base import Strategy
from .looped import Looped
from .resident import OneStage, Reread, Resident
from .split import Split

STRATEGIES: dict[str, Strategy] = {each.name: each for each in (Resident(), OneStage(), Reread(), Looped(), Split())}

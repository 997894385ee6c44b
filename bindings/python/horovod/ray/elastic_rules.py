"""How an elastic job may change."""

from __future__ import annotations

import math
from typing import Any, NamedTuple

from horovod.ray.arguments import check_amount, check_count
from horovod.ray.demand import Demand
from horovod.runner.launcher_process import spell_cooldown, spell_options


class Rules(NamedTuple):
    """What the driver must know of them, and all of them as horovodrun's options."""

    demand: Demand
    least: int
    slot_seconds: float
    options: list[str]

    @classmethod
    def read(
        cls,
        demand: Demand,
        bounds: dict[str, Any],
        elastic_timeout: Any,
        reset_limit: Any,
        cooldown_range: Any,
    ) -> Rules:
        """Check an executor's arguments. `bounds` has the minimum and maximum, by its names."""
        (least_name, least), (most_name, most) = bounds.items()
        least = check_count(least_name, least)
        seconds = check_amount("elastic_timeout", elastic_timeout)
        if reset_limit is not None:
            check_count("reset_limit", reset_limit, least=0)
        values = {
            "--num-proc": least,
            "--min-np": least,
            "--max-np": None if most is None else check_count(most_name, most, least),
            "--elastic-timeout": math.ceil(seconds),
            "--reset-limit": reset_limit,
        }
        options = [*spell_options(values), *spell_cooldown(cooldown_range)]
        return cls(demand, least, seconds, options)

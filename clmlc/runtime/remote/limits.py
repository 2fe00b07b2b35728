"""How long clmlc waits for a runner, and for the link to it."""

import math
import os

from attrs import frozen

from clmlc.errors import OptionError


@frozen
class Limit:
    variable: str
    default: float

    @property
    def seconds(self) -> float:
        text = os.environ.get(self.variable, "").strip() or str(self.default)
        try:
            seconds = float(text)
        except ValueError:
            seconds = math.nan
        if not 0 < seconds < math.inf:
            raise OptionError(
                f"{self.variable} is {text!r}. Set it to a number of seconds above 0."
            )
        return seconds


LINK = Limit("CLMLC_LINK_TIMEOUT", 60)
"""For an adb or ssh command, for the runner to start, and for any silence after that."""
WORK = Limit("CLMLC_WORK_TIMEOUT", 300)
"""For one load or one run in a runner that is alive."""
KERNELS_PER_WORK_LIMIT = 50
"""So many kernels add the whole of `WORK` again. Some drivers build them in the first run."""

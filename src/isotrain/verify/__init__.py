"""Run an unedited script in one process and in a layout, and find where the two part.

`runs` starts both through `script`, which has an observer look on (`watched`), and puts an
`overlay` over its files. The first run leaves a `record`; in the second, each rank compares its
own elements with that. `verdict` tells rounding from a fault.
"""

from isotrain.verify.runs import verify
from isotrain.verify.verdict import Verdict

__all__ = ["Verdict", "verify"]

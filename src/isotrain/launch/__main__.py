"""The launcher's own processes: `nursery ORDERS COMMAND...` or `rank DESCRIPTOR COMMAND...`."""

import json
import sys

from isotrain.launch import nursery, rank

role, orders, *command = sys.argv[1:]
(nursery.run if role == "nursery" else rank.run)(json.loads(orders), command)

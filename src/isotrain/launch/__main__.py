"""The launcher's own processes: `fork-server ORDERS COMMAND...` or `rank DESCRIPTOR COMMAND...`."""

import json
import sys

from isotrain.launch import fork_server, rank

role, orders, *command = sys.argv[1:]
(fork_server.run if role == "fork-server" else rank.run)(json.loads(orders), command)

"""The shared-memory transport, for CPU ranks on one Linux host.

`segment` shares the memory, `collectives` and `mail` move bytes through it, and `backend` presents
them to torch.distributed. The work is done on NumPy views, which autograd, function modes and
dispatch modes do not see.
"""

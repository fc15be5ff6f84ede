"""The launcher: starts a job's ranks on one host or many, as torchrun does, and supervises them.

Once `start` has checked the settings, the caller's process is the `agent`. Its `fork_server`
imports torch once and forks the ranks, and the agent agrees with other hosts' agents through the
`cluster` and `coordination`. Only a job of several hosts makes the agent itself import torch.
"""

from isotrain.launch.hosts import Hosts
from isotrain.launch.outcome import JobFailed
from isotrain.launch.start import launch

__all__ = ["Hosts", "JobFailed", "launch"]

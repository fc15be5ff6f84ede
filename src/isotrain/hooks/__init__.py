"""What a Trainer does besides training, and two traces that also work in a plain loop."""

from isotrain.hooks.base import Hook, Outcome, Run
from isotrain.hooks.control import EarlyStopping, Save, SaveBest, Schedule, StopOnNonFinite
from isotrain.hooks.memory import Memory, TraceMemory, memory_trace
from isotrain.hooks.metrics import Accuracy, Loss, Perplexity
from isotrain.hooks.output import Log, Progress
from isotrain.hooks.profiling import Profile, profile
from isotrain.hooks.replies import Replies
from isotrain.hooks.speed import FlopsUtilisation, Throughput, Timing

__all__ = [
    "Accuracy",
    "EarlyStopping",
    "FlopsUtilisation",
    "Hook",
    "Log",
    "Loss",
    "Memory",
    "Outcome",
    "Perplexity",
    "Profile",
    "Progress",
    "Replies",
    "Run",
    "Save",
    "SaveBest",
    "Schedule",
    "StopOnNonFinite",
    "Throughput",
    "Timing",
    "TraceMemory",
    "memory_trace",
    "profile",
]

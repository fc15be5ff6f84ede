"""Saving and loading a run, or only its weights, in any layout."""

from isotrain.checkpoint.checkpointer import Checkpointer
from isotrain.checkpoint.export import save_model, whole_state_dict
from isotrain.checkpoint.weights import load_weights

__all__ = ["Checkpointer", "load_weights", "save_model", "whole_state_dict"]

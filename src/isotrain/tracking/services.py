"""Trackers for Weights & Biases and MLflow. Their own variables choose account and server."""

from __future__ import annotations

import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from isotrain.tracking.base import Tracker, warn_left_out


class WeightsAndBiases(Tracker):
    """Values pass as they are, so `wandb.Image` and its like work."""

    name = "wandb"

    def __init__(self, directory: Path, project: str | None = None, **options: Any) -> None:
        import wandb

        directory.mkdir(parents=True, exist_ok=True)
        options = {"project": project, "dir": directory, **options}
        self.tracker = self.run = wandb.init(**options)

    def log(self, values: Mapping[str, Any], step: int | None = None, **options: Any) -> None:
        self.run.log(dict(values), step=step, **options)

    def log_settings(self, settings: Mapping[str, Any]) -> None:
        self.run.config.update(dict(settings), allow_val_change=True)

    def close(self) -> None:
        self.run.finish()


class MLflow(Tracker):
    """Numbers become metrics. Without a tracking server, they go to `mlflow.db` in the folder."""

    name = "mlflow"

    def __init__(self, directory: Path, project: str | None = None, **options: Any) -> None:
        import mlflow

        self._mlflow = mlflow
        if not mlflow.is_tracking_uri_set():
            directory.mkdir(parents=True, exist_ok=True)
            mlflow.set_tracking_uri(f"sqlite:///{directory.absolute() / 'mlflow.db'}")
        if project:
            mlflow.set_experiment(project)
        self._owns_run = mlflow.active_run() is None
        self.tracker = mlflow.active_run() or mlflow.start_run(**options)

    def log(self, values: Mapping[str, Any], step: int | None = None) -> None:
        metrics = {}
        for key, value in values.items():
            if isinstance(value, int | float):
                metrics[_mlflow_key(key)] = float(value)
            elif value is not None:
                warn_left_out("MLflow", key, value)
        self._mlflow.log_metrics(metrics, step=step, run_id=self.tracker.info.run_id)

    def log_settings(self, settings: Mapping[str, Any]) -> None:
        parameters = {_mlflow_key(key): value for key, value in settings.items()}
        self._mlflow.log_params(parameters, run_id=self.tracker.info.run_id)

    def close(self) -> None:
        if self._owns_run:
            self._mlflow.end_run()


def _mlflow_key(key: str) -> str:
    """MLflow refuses names such as `acc@5`, which is no reason to end a run."""
    return re.sub(r"[^\w./ -]", "_", key)

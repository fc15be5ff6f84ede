"""Trackers for Weights & Biases and MLflow. Their own variables choose account and server."""

from __future__ import annotations

import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from isotrain.environment import variable
from isotrain.tracking.base import Tracker, warn_left_out


class WeightsAndBiases(Tracker):
    """Values pass as they are, so `wandb.Image` and its like work."""

    name = "wandb"

    def __init__(self, directory: Path, project: str | None = None, **options: Any) -> None:
        import wandb

        options = {"project": project, "dir": variable("WANDB_DIR") or directory, **options}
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
        chosen = ("MLFLOW_EXPERIMENT_NAME", "MLFLOW_EXPERIMENT_ID", "MLFLOW_RUN_ID")
        if project and not any(map(variable, chosen)):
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
        """MLflow refuses to change a parameter, so a later value becomes a tag."""
        run, client = self.tracker.info.run_id, self._mlflow.MlflowClient()
        given = {_mlflow_key(key): str(value) for key, value in settings.items()}
        known = client.get_run(run).data.params
        self._mlflow.log_params({k: v for k, v in given.items() if k not in known}, run_id=run)
        for key, value in given.items():
            if known.get(key, value) != value:
                client.set_tag(run, key, value)

    def close(self) -> None:
        if self._owns_run:
            self._mlflow.end_run()


def _mlflow_key(key: str) -> str:
    """MLflow takes only names that are short and plain relative paths."""
    parts = re.sub(r"[^\w./ -]", "_", key).replace("..", "_").split("/")
    return "/".join(part for part in parts if part not in ("", "."))[:250].rstrip("/.") or "_"

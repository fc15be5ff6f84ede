"""A logger that knows ranks."""

from __future__ import annotations

import logging
from typing import Any

import torch.distributed as dist

from isotrain import environment


class RankLogger(logging.LoggerAdapter[logging.Logger]):
    """Logs from the main process. Two more keywords of each call change that.

    `main_process_only=False` logs from every rank, with its number. `in_order=True` does so one
    rank after another, and every rank must make the call.
    """

    def __init__(self, logger: logging.Logger) -> None:
        super().__init__(logger)
        self._warned: set[tuple[str, ...]] = set()

    def log(self, level: int, msg: object, *args: object, **kwargs: Any) -> None:
        in_order = kwargs.pop("in_order", False)
        main_process_only = kwargs.pop("main_process_only", not in_order)
        joined = dist.is_initialized()
        rank = dist.get_rank() if joined else environment.membership().rank
        if main_process_only:
            turns = [rank == 0]
        else:
            msg = f"[rank {rank}] {msg}"
            ranks = range(dist.get_world_size()) if in_order and joined else [rank]
            turns = [turn == rank for turn in ranks]
        kwargs["extra"] = {"rank": rank, **(kwargs.get("extra") or {})}
        kwargs["stacklevel"] = kwargs.get("stacklevel", 1) + 1
        for is_mine in turns:
            if is_mine:
                self.logger.log(level, msg, *args, **kwargs)
            # Levels often differ by rank, so a rank that logs nothing waits too.
            if len(turns) > 1:
                dist.barrier()

    def warning_once(self, msg: object, *args: object, **kwargs: Any) -> None:
        """Like `warning`, the first time for each message."""
        if (key := tuple(map(str, (msg, *args)))) not in self._warned:
            self._warned.add(key)
            self.warning(msg, *args, stacklevel=kwargs.pop("stacklevel", 1) + 1, **kwargs)


def get_logger(name: str, log_level: str | int | None = None) -> RankLogger:
    """`logging.getLogger(name)`, which logs from the main process only.

    A call with `main_process_only=False` logs from every rank, and one with `in_order=True` from
    one rank after another. `warning_once` gives each message once.

    Args:
        name: The logger's name.
        log_level: A level to set, such as `"info"`.

    Examples:
        >>> logger = get_logger("train", "info")
        >>> logger.info("%d rows", 12, main_process_only=False)
    """
    logger = logging.getLogger(name)
    if log_level is not None:
        logger.setLevel(log_level.upper() if isinstance(log_level, str) else log_level)
    return RankLogger(logger)

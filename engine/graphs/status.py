"""What ``list_graphs`` and ``get_health`` return. Immutable."""

from dataclasses import dataclass
from typing import Literal

type GraphState = Literal["unloaded", "loading", "ready", "failed"]


@dataclass(frozen=True)
class GraphStatus:
    state: GraphState
    error: str | None = None
    """Why the last load failed, while ``state`` is ``"failed"``."""
    resident_bytes: int = 0
    """What the graph counts against ``max_model_bytes``."""


@dataclass(frozen=True)
class Health:
    live: bool
    """False if the session can never run another job."""
    ready: bool
    """Whether the session accepts jobs, and every graph can serve them."""
    reasons: tuple[str, ...] = ()
    """Why ``live`` or ``ready`` is false."""

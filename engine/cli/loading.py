"""Loads a command's model into its session. Main thread."""

import os

import engine
from engine.cli.conversion_hints import get_model_hint
from engine.cli.terminal import CommandError, format_error


def load_model(
    session: engine.Session, path: str, profile_directory: str | None = None
) -> engine.GraphInfo:
    """Add the model at ``path`` as the graph ``"model"``, and return its description."""
    try:
        session.add_graph("model", path, profile=profile_directory)
    except engine.InvalidModelError as error:
        if os.path.exists(path) and (hint := get_model_hint(path)):
            raise CommandError(f"{format_error(error)}; {hint}") from None
        raise
    return session.describe("model")

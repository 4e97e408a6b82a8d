"""Watching a running graph: callbacks, prints, dumps and metrics."""

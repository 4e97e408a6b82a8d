"""Graphs by name: their configuration, loading, and the execution plans that create their jobs."""

"""Executing one batch: collate, run, verify, split. ``Backend`` is the seam for a cluster."""

"""Resuming the waiters of settled jobs, and running callbacks on their loop or thread."""

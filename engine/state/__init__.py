"""What outlives a job: variables, streams and checkpoints."""

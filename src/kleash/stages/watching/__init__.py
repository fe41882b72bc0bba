"""The parts of `kleash watch`: a live trainer, a folder of checkpoints, and rollout dumps."""

"""The optimizer, micro-batches, checkpoints and trackers, for any algorithm. Private."""

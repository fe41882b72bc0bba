"""The parts of `kleash collect`."""

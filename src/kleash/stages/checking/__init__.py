"""The parts of `kleash check`."""

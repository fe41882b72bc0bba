"""The parts of `kleash run`."""

"""The parts of `kleash audit`."""

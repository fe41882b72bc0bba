"""Measuring a model on held-out data: as it trains, and for its verdict. Private."""

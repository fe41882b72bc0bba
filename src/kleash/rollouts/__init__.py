"""Sampling replies, and their per-token statistics. Private."""

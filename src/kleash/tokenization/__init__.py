"""Chat templates, truncation and token sequences. Needs no torch. Private."""

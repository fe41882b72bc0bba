"""The forward pass: packing, attention, the KV cache, the LM head, and their self-check. Private."""

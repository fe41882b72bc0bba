"""Sampling on a stock vLLM server, over HTTP. vLLM is never imported. Start at `session.py`. Private."""

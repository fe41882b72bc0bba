"""The method: one step of PPO, RLOO or GRPO. Start at `step.py`. Private."""

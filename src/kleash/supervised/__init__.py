"""SFT, reward-model and DPO training: one loop and their losses. Private."""

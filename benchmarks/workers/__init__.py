"""What runs in a job's own process. A peer's environment has no kleash, so its workers import none."""

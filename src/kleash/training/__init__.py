"""What is trained and on what, each method's update, the optimizer and checkpoints. Private."""

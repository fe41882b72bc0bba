"""Several processes under torchrun: joining them, and making sure that none waits for ever."""

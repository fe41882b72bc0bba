"""Where models run: placement, the process group, FSDP and CPU kernels. Private."""

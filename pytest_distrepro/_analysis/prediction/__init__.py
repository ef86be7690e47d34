"""Says from a run that passed whether it would jam on NCCL."""

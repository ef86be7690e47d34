"""Spreads a world over the nodes of a torchrun or Slurm job."""

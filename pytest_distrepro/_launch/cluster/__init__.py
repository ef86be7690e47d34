"""Spreads a world over the nodes of a torchrun or Slurm job.

Every node runs the same command. The nodes meet (`rendezvous.py`) and check that they have the same
code (`checkout.py`). From then on node 0 does all the work, and calls the others' `Machine`s
(`nodes.py`) over a connection to each (`link.py`). `world.py` makes their ranks look like one set.
"""

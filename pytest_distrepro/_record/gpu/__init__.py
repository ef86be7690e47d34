"""What the recorder keeps only on NCCL: streams, CUDA graphs, and the GPU that each call uses.

The code calls a GPU a *card* where it means its index in this process.
"""

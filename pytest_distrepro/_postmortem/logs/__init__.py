"""Reads what torch, NCCL and launchers print."""

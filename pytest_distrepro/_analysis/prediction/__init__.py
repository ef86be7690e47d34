"""Predicts whether a run that passed, usually on gloo, would jam on NCCL."""

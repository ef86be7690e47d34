"""The programs that can be searched: our own LoRA training step, and the user's script."""

"""Works back from the size of a stuck message to the LoRA configurations that send it."""

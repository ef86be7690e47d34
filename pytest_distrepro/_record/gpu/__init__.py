"""What the recorder follows only where tensors are on a GPU."""

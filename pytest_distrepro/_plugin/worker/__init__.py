"""What runs in a template and in its ranks."""

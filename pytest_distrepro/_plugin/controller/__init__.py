"""What runs in the pytest that the user started."""

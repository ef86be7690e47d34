"""The recorder. It attaches to any torch process, whoever started it."""

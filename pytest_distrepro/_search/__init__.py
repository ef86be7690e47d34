"""Runs LoRA cases on worlds, chooses which to run next, and says what came of them."""

"""Starting, watching and ending the ranks of a world. Needs no pytest."""

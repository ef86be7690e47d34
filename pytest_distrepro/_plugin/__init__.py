"""The pytest side: what the controller and the ranks share."""

"""The life of a rank that we started: seeding, faults, simulation and exit."""

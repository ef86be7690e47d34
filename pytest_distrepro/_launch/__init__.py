"""Starts the ranks of a world, has them supervised, and ends them. It needs no pytest.

Each of these hands the work to the next:

    Launcher       runs one world after another, and returns each one's Outcome
    ClusterWorld   divides a world's ranks among the nodes, of which there is usually one
    Machine        holds a node's templates and its leases of cores and GPUs
    LocalRanks     starts a node's ranks from the templates, and reads their files
"""

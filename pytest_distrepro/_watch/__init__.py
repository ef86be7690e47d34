"""`distrepro watch`: follows a job that someone else launches, on one node or on many.

    ranks --spool--> relay --tape--> state --> builder --> monitor --> announcer
          <--------- relay <--tape------------------------ looks <---'
    '----- on every node -----'      '------ on one node, the coordinator ------'

Each node runs the user's `command`, and a `node` loop that relays its ranks' bytes to the shared
`folder`. One of the nodes is also the `coordinator`: it sorts all processes into worlds, and gives
each world the builder and the supervisor that a test has. It saves its `state` now and then, so
that any node can take over, and so that `distrepro explain` can read the job at any time.
"""

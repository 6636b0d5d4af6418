"""`warmroute compare`: one workload, live, through several routers in front of the same workers."""

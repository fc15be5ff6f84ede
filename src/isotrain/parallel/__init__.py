"""Each kind of parallelism, as a function of model, mesh and plan."""

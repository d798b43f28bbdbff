"""The HTTP service, its job queue and workers, and sweeps over a Ray cluster."""

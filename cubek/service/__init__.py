"""The HTTP service, its job queue and its workers."""

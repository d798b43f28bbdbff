"""Users' own Triton kernels: recording a call, and running it again in another process."""

"""Finding the fastest of many candidates in few trials. Nothing here knows about kernels."""

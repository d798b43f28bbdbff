"""Finding the fastest of many candidates in few trials."""

"""The processes that compile and measure, where a candidate may crash or hang."""

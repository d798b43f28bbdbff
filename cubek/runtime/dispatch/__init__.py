"""From a call to its launch, for any operation."""

"""The estimate, the search and borrowing, on recorded GPU times."""

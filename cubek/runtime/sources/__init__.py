"""Where the table that serves comes from: a store or file, the package, or a service."""

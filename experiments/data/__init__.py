"""Loaders: each returns a `Task`, but for the tables in `observational`."""

"""`circe-audit`: test a table of predictions from the command line."""

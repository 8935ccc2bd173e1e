"""The kernel tests' engine. `pipeline` outlines it; docs/architecture.md has the reading order."""

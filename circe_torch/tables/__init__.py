"""Reading a user's table, as people really save it, into typed columns."""

from circe_torch.tables.files import read_chunks, read_table
from circe_torch.tables.table import Table

__all__ = ["Table", "read_chunks", "read_table"]

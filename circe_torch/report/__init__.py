"""Self-contained HTML pages, for audits and for sweeps."""

from circe_torch.report.page import Page, plain_text

__all__ = ["Page", "plain_text"]

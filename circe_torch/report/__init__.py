"""Self-contained HTML pages, for audits and for sweeps."""

from circe_torch.report.page import Page, Ranged, plain_text

__all__ = ["Page", "Ranged", "plain_text"]

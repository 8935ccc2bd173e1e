"""Regression on the conditioning variable."""

from circe_torch.embedding.conditional_mean import ConditionalMeanEmbedding

__all__ = ["ConditionalMeanEmbedding"]

"""A side whose kernel, regression or sampler the user chose."""

from collections.abc import Sequence

import torch
from torch import Tensor

from circe_torch.embedding import ConditionalMeanEmbedding
from circe_torch.embedding.ridge import Outputs
from circe_torch.testing.sides import Sample, Side, View

Embeddings = ConditionalMeanEmbedding | Sequence[ConditionalMeanEmbedding]
"""Settings for a side's regression, or a pair of them: one for each half."""

FOLDS = 5


def embedded_side(sample: Sample, embeddings: Embeddings, own_rows: bool) -> Side:
    """Residuals of kernel features, each from a regression that did not see its row.

    Every part regresses onto the first embedding's features. ``own_rows`` asks for the residuals
    of the parts' own rows too, which takes a regression for each of a few folds.
    """
    if isinstance(embeddings, ConditionalMeanEmbedding):
        embeddings = [embeddings] * len(sample.parts)
    if not isinstance(embeddings, Sequence) or not all(
        isinstance(embedding, ConditionalMeanEmbedding) for embedding in embeddings
    ):
        raise TypeError(f"an embedding must be a ConditionalMeanEmbedding, got {embeddings!r}")
    if len(embeddings) != len(sample.parts):
        raise ValueError(f"got {len(embeddings)} embeddings for {len(sample.parts)} regressions")
    if sample.values.is_constant:
        return Side([], bound=1.0)
    if any(embedding.sampler is None for embedding in embeddings):
        sample.require_fitting_rows()
    feature_map = embeddings[0].fit_feature_map(sample.values)
    features = feature_map(sample.values.values[: sample.rows])
    predicted, held_out, predictions = features.clone(), sample.held_out, []
    for embedding, part in zip(embeddings, sample.parts, strict=True):
        if len(held_out):
            predictions.append(_predict(embedding, sample, feature_map, part, held_out))
        if own_rows:
            units = part if sample.groups is None else sample.groups[part]
            folds = units.unique(return_inverse=True)[1] % FOLDS
            for fold in range(FOLDS):
                rows = part[(folds == fold) & (part < sample.rows)]
                if len(rows):
                    others = part[folds != fold]
                    predicted[rows] = _predict(embedding, sample, feature_map, others, rows)
    difference = None
    if predictions:
        predicted[held_out] = torch.stack(predictions).mean(0)
    if len(predictions) == 2:
        difference = torch.zeros_like(features)
        difference[held_out] = (predictions[0] - predictions[1]) / 2
    residual = features - predicted
    error = residual[held_out if len(held_out) else slice(None)].square().sum(1).mean()
    settings = {
        "kernel": repr(feature_map.kernel),
        "regression_rows": [len(part) for part in sample.parts],
    }
    quality = 1 - (error / features.var(0).sum().clamp_min(1e-300)).item()
    return Side(
        [View.of("kernel", residual, difference)], quality, settings, feature_map.kernel.bound
    )


def _predict(
    embedding: ConditionalMeanEmbedding,
    sample: Sample,
    outputs: Outputs,
    fitting: Tensor,
    rows: Tensor,
) -> Tensor:
    mean, _ = embedding.regress(sample.values[fitting], sample.given[fitting], outputs)
    return mean(sample.given.values[rows])

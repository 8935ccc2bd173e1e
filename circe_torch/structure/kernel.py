"""The dependence contribution kernel of Markham, Das and Grosse-Wentrup (arXiv 2106.03480)."""

import math
from typing import Literal, Self

import numpy as np
from sklearn.base import BaseEstimator, ClassNamePrefixFeaturesOutMixin, TransformerMixin
from sklearn.utils.validation import check_is_fitted

from circe_torch.inputs import Data
from circe_torch.structure.centred import CentredDistances, require_size
from circe_torch.structure.graphs import critical_value

Form = Literal["features", "code"]


class _Transformer(ClassNamePrefixFeaturesOutMixin, TransformerMixin, BaseEstimator):
    """What the features and the kernel share: the training rows' centred distances."""

    alpha: float

    def fit(self, X: Data, y: object = None) -> Self:
        """Remember the (n, m) training rows, against which all rows are centred."""
        self.threshold_ = critical_value(self.alpha)
        self.distances_ = CentredDistances(X, "X")
        if len(self.distances_.columns) < 2:
            raise ValueError(
                f"X has {len(self.distances_.columns)} feature(s) that vary, but dependence needs "
                "a table with at least 2"
            )
        self.n_features_in_ = self.distances_.schema.width
        return self

    @property
    def feature_names_in_(self) -> np.ndarray:
        """The training columns' names, if they had names."""
        if not all(self.distances_.schema.columns):
            raise AttributeError("the training columns had no names")
        return np.array(self.distances_.schema.columns, dtype=object)

    def transform(self, X: Data) -> np.ndarray:
        """Transform training rows or new ones. No row's result depends on the others in ``X``."""
        check_is_fitted(self)
        return self._transform(self.distances_.prepare(X))

    def fit_transform(self, X: Data, y: object = None) -> np.ndarray:
        """`fit`, then `transform`, in less time."""
        return self.fit(X)._transform(self.distances_.rows)

    def _transform(self, rows: list[np.ndarray]) -> np.ndarray:
        raise NotImplementedError

    def _unit_features(self, rows: list[np.ndarray]) -> np.ndarray:
        count = math.comb(len(rows) + 1, 2)
        require_size(count * len(rows[0]), "the features", "use fewer columns or rows")
        features, start = np.empty((len(rows[0]), count)), 0
        for products in self.distances_.products(rows):
            # An entry off the diagonal stands for itself and its mirror image.
            products[1:] = (products[1:] - self.threshold_) * math.sqrt(2)
            features[:, start : start + len(products)] = products.T
            start += len(products)
        features /= np.sqrt(np.einsum("ij,ij->i", features, features))[:, None]
        return features


class DependenceFeatures(_Transformer):
    """A scikit-learn transformer from rows to what each adds to the dependence between columns.

    Row i's contribution is the m×m matrix φᵢ = ZᵢᵀZᵢ − T. Column j of Zᵢ holds the row's centred
    distances to the training rows in column j, over that column's mean distance. T is zero on the
    diagonal and the critical value of `dependence_graph` elsewhere. `transform` flattens φᵢ to a
    unit vector of m(m + 1)/2 entries, leaving out constant columns.

    Example:
        >>> table = np.random.default_rng(0).normal(size=(50, 3))
        >>> features = DependenceFeatures().fit(table)
        >>> features.transform(table[:5]).shape, features.contributions(table[:5]).shape
        ((5, 6), (5, 3, 3))
    """

    def __init__(self, alpha: float = 0.05) -> None:
        self.alpha = alpha

    def contributions(self, X: Data) -> np.ndarray:
        """The (n, m, m) matrices φᵢ. Their training mean is positive on the graph's edges."""
        check_is_fitted(self)
        rows, varying, m = self.distances_.prepare(X), self.distances_.varying, self.n_features_in_
        require_size(len(rows[0]) * m * m, "the contributions", "pass fewer rows at a time")
        matrices = np.zeros((len(rows[0]), m, m))
        for j, products in enumerate(self.distances_.products(rows)):
            matrices[:, varying[j], varying[j:]] = matrices[:, varying[j:], varying[j]] = products.T
        matrices -= self.threshold_ * (1 - np.eye(m))
        return matrices

    def _transform(self, rows: list[np.ndarray]) -> np.ndarray:
        return self._unit_features(rows)

    @property
    def _n_features_out(self) -> int:
        return math.comb(len(self.distances_.columns) + 1, 2)


class DependenceKernel(_Transformer):
    """A scikit-learn transformer from rows to their kernel values with the training rows.

    Put it before any estimator that takes ``kernel="precomputed"``.

    Args:
        alpha: The level of the dependence test behind the kernel.
        form: ``"features"`` is the cosine between two rows' `DependenceFeatures`. ``"code"`` is
            the different kernel that the authors' code computes, and their results rest on: the
            normalised G² − 2t(H − G) + t√(m(m − 1)), with G = Σⱼ ZʲZʲ, H = (Σⱼ Zʲ)², and t the
            critical value over n.

    Example:
        >>> table = np.random.default_rng(0).normal(size=(50, 3))
        >>> DependenceKernel().fit(table).transform(table[:5]).shape
        (5, 50)
    """

    def __init__(self, alpha: float = 0.05, form: Form = "features") -> None:
        self.alpha = alpha
        self.form = form

    def fit(self, X: Data, y: object = None) -> Self:
        if self.form not in ("features", "code"):
            raise ValueError(f'form must be "features" or "code", got {self.form!r}')
        super().fit(X)
        if self.form == "features":
            self.features_ = self._unit_features(self.distances_.rows)
        return self

    def _transform(self, rows: list[np.ndarray]) -> np.ndarray:
        if self.form == "code":
            return self._code_kernel(rows)
        require_size(len(rows[0]) * self.distances_.size, "the kernel", "use DependenceFeatures")
        features = self.features_ if rows is self.distances_.rows else self._unit_features(rows)
        return features @ self.features_.T

    def _code_kernel(self, rows: list[np.ndarray]) -> np.ndarray:
        distances, training = self.distances_, self.distances_.rows
        entries = 4 * max(len(rows[0]), distances.size) * distances.size
        require_size(entries, 'form="code"', 'use form="features"')
        t, m = self.threshold_ / distances.size, len(rows)

        def similarity(g: np.ndarray, h: np.ndarray) -> np.ndarray:
            """Overwrites both arguments, which may be large."""
            h -= g
            h *= -2 * t
            h += np.square(g, out=g)
            h += t * math.sqrt(m * (m - 1))
            return h

        def lengths(own: list[np.ndarray], summed: np.ndarray) -> np.ndarray:
            squares = np.einsum("ij,ij->i", summed, summed)
            # With very few rows t is large enough to make this negative.
            return np.sqrt(similarity(distances.square_norms(own), squares).clip(min=1e-12))

        right = distances.summed(training)
        left = right if rows is training else distances.summed(rows)
        kernel = similarity(distances.overlaps(rows), left @ right.T)
        kernel /= lengths(rows, left)[:, None]
        kernel /= lengths(training, right)
        return np.clip(kernel, -1, 1, out=kernel)

    @property
    def _n_features_out(self) -> int:
        return self.distances_.size


def dependence_kernel(
    X: Data, Y: Data = None, *, alpha: float = 0.05, form: Form = "features"
) -> np.ndarray:
    """The `DependenceKernel` between the rows of ``X`` and the training rows ``Y``.

    ``Y`` defaults to ``X``. The signature is that of a callable kernel in ``sklearn.svm``.

    Example:
        >>> table = np.random.default_rng(0).normal(size=(50, 3))
        >>> np.allclose(dependence_kernel(table[:5], table), dependence_kernel(table)[:5])
        True
    """
    kernel = DependenceKernel(alpha, form)
    return kernel.fit_transform(X) if Y is None or Y is X else kernel.fit(Y).transform(X)

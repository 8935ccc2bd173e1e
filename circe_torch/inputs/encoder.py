"""The one encoder: numbers are scaled, and labels become indicators."""

from collections.abc import Collection

import torch
from torch import Tensor

from circe_torch.inputs.kinds import class_positions, distinct_rows, varying_columns
from circe_torch.inputs.scales import centre_and_scale, tame
from circe_torch.inputs.schema import Variable
from circe_torch.sampling import fixed_normals
from circe_torch.state import record


@record
class RandomCodes:
    """For a column of very many labels: unit vectors of random signs, as good as orthogonal."""

    column: int
    labels: Tensor  # (k, 1)
    codes: Tensor  # (k + 1, width), ending in zeros for labels that were never seen

    def __call__(self, values: Tensor) -> Tensor:
        return self.codes[class_positions(values[:, self.column, None], self.labels)]


@record
class Encoder:
    """Maps (n, d) values to (n, width) features: [tame((x − centre) / scale), 1(x = label)].

    A column of either kind is in both parts, and a constant one in neither. A label that `fit`
    never saw has no indicator. Indicators are in order of first appearance, so renaming labels
    changes nothing.

    Example:
        >>> from circe_torch.inputs import read
        >>> variable = read({"age": [20.0, 30.0, 40.0], "sex": ["F", "M", "F"]}, "x")
        >>> Encoder.fit(variable)(variable.values).round().tolist()
        [[-1.0, 1.0, 0.0], [0.0, 0.0, 1.0], [1.0, 1.0, 0.0]]
    """

    number_columns: Tensor
    centre: Tensor
    scale: Tensor
    label_columns: Tensor  # for each indicator, its column
    labels: Tensor  # and its label
    tamed: bool
    random_codes: tuple[RandomCodes, ...] = ()

    @staticmethod
    def fit(
        variable: Variable,
        *,
        columns: Collection[int] | None = None,
        scaled: bool = True,
        max_indicators: int | None = None,
        drop_binary: bool = False,
    ) -> "Encoder":
        """Find the scales and the labels.

        Args:
            columns: The positions of the columns to encode, if not all.
            scaled: False only centres the numbers, which keep their units and outliers.
            max_indicators: A column with more labels gets this many random codes; 0 gives none.
            drop_binary: Two labels get one indicator, of the second to appear.
        """
        values, fields = variable.values, variable.schema.fields
        varying = varying_columns(values).nonzero()[:, 0].tolist()
        varying = varying if columns is None else [j for j in varying if j in columns]
        numbers = values.new_tensor([j for j in varying if fields[j].kind != "label"]).long()
        centre, scale = centre_and_scale(values.index_select(1, numbers))
        owners, labels, random_codes = [], [values.new_empty(0)], []
        for j in (j for j in varying if fields[j].kind != "number" and max_indicators != 0):
            classes = distinct_rows(values[:, j, None])[0][:, 0]
            if max_indicators is not None and len(classes) > max_indicators:
                codes = fixed_normals(len(classes) + 1, max_indicators, values).sign()
                codes[-1] = 0
                random_codes.append(RandomCodes(j, classes[:, None], codes / max_indicators**0.5))
            else:
                labels.append(classes[1:] if drop_binary and len(classes) == 2 else classes)
                owners += [j] * len(labels[-1])
        scale = scale if scaled else torch.ones_like(scale)
        indicators = numbers.new_tensor(owners), torch.cat(labels)
        return Encoder(numbers, centre, scale, *indicators, scaled, tuple(random_codes))

    @property
    def width(self) -> int:
        """The number of features."""
        coded = sum(codes.codes.shape[1] for codes in self.random_codes)
        return len(self.centre) + len(self.labels) + coded

    def __call__(self, values: Tensor) -> Tensor:
        if not len(self.labels) and not self.random_codes:
            return self.numbers(values)
        if not len(self.centre):
            return self.indicators(values)
        return torch.cat([self.numbers(values), self.indicators(values)], 1)

    def numbers(self, values: Tensor) -> Tensor:
        """The first part: a feature for each of `number_columns`."""
        numbers = (values.index_select(1, self.number_columns) - self.centre) / self.scale
        return tame(numbers) if self.tamed else numbers

    def indicators(self, values: Tensor) -> Tensor:
        """The second part: the indicators, which are 0 or 1, then any random codes."""
        indicators = (values.index_select(1, self.label_columns) == self.labels).to(values.dtype)
        if not self.random_codes:
            return indicators
        return torch.cat([indicators, *(codes(values) for codes in self.random_codes)], 1)

"""From whatever the user holds to a matrix whose columns each have a kind.

In reading order: `containers` takes the data apart, `kinds` decides what each column holds,
`schema` remembers that for later rows, `variables` checks a call's arguments, and `encoder` turns
numbers and labels into features.
"""

from circe_torch.inputs.containers import Data, Declared, Kind, as_labels, as_numbers
from circe_torch.inputs.encoder import Encoder
from circe_torch.inputs.kinds import class_codes, varying_columns
from circe_torch.inputs.scales import centre_and_scale, standardise, tame
from circe_torch.inputs.schema import Schema, Variable
from circe_torch.inputs.variables import (
    encode_batch,
    read,
    read_aligned,
    read_known,
    read_like,
    read_variables,
    with_labels_in,
)

__all__ = [
    "Data",
    "Declared",
    "Encoder",
    "Kind",
    "Schema",
    "Variable",
    "as_labels",
    "as_numbers",
    "centre_and_scale",
    "class_codes",
    "encode_batch",
    "read",
    "read_aligned",
    "read_known",
    "read_like",
    "read_variables",
    "standardise",
    "tame",
    "varying_columns",
    "with_labels_in",
]

"""JSON that every parser reads."""

import json
from typing import Any


def without_nan(content: Any) -> Any:
    """`content` with `None` for NaN and infinity, for which JSON has no words.

    Example:
        >>> without_nan({"gap": [0.5, float("nan")]})
        {'gap': [0.5, None]}
    """
    return json.loads(json.dumps(content), parse_constant=lambda _: None)

"""A user's study. It imports no PyTorch, so a process that runs it starts quickly."""

from matplotlib.figure import Figure


def study(seed, size):
    figure = Figure(figsize=(2, 1))
    figure.subplots().plot(range(size))
    rows = [{"name": "<b>row</b>", "value": seed + size, "undefined": float("nan")}]
    return rows, {"curve": figure}

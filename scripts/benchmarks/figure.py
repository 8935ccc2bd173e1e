"""Draw the README's figure: plain training beside CIRCE, on sprites whose shortcut has shifted."""

from pathlib import Path

import torch
from circe_torch.experiments.data.synthetic import sprites
from circe_torch.experiments.models import convnet
from loop import error, fitted, predict, train
from matplotlib.figure import Figure

from circe_torch import CIRCE, AutoWeight


def main() -> None:
    task = sprites()
    assert task.shifted is not None
    figure = Figure(figsize=(10, 3.1), layout="constrained")
    *examples, plain, penalised = figure.subplots(1, 4)
    for axes, rows, title in zip(
        examples, (task.train, task.shifted), ("Training images", "Shifted images"), strict=True
    ):
        axes.imshow(rows.inputs[:500, 0].float().mean(0), cmap="Greys", origin="lower")
        axes.set(title=f"{title}, averaged", xlabel="position (the shortcut)", xticks=[], yticks=[])
    examples[0].set_ylabel("height (the target)")

    methods = [(plain, "Plain", None), (penalised, "CIRCE", fitted(AutoWeight(CIRCE()), task))]
    for axes, name, regulariser in methods:
        torch.manual_seed(0)
        network = train(convnet(task.input_shape, 1), task, regulariser, steps=1500)
        predictions, rows = predict(network, task, task.shifted), task.shifted
        dots = axes.scatter(rows.target, predictions, 4, rows.nuisance, cmap="coolwarm")
        title = f"{name}: shifted MSE {error(predictions, rows.target):.2f}"
        axes.set(title=title, xlabel="true height", ylabel="predicted height", ylim=(-2.5, 2.5))
        axes.spines[["top", "right"]].set_visible(False)
    figure.colorbar(dots, label="position", ticks=[])
    for axes in figure.axes:
        axes.title.set_fontsize("medium")
    figure.savefig(Path(__file__).parents[2] / "docs/sprites.png", dpi=110)


if __name__ == "__main__":
    main()

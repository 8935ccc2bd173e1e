# Plain training.
weight: 0

"""The engine of the kernel tests. `pipeline.run` calls its steps, which read in this order.

- `arguments` checks the data and the options.
- `split` deals the rows into those that are regressed on and those that are tested.
- `factors` holds the Gram matrices that the statistic multiplies, in low-rank form.
- `residuals` makes them for each variable: it takes `features` of it, from which `regression`
  subtracts what ``given`` predicts, and `missed` bounds the signal that this leaves in them.
- `weights` makes the kernels on ``given``.
- `statistic` sums their products over pairs of rows.
- `bias` works out what the regressions add to that sum.
- `null` draws the sum as the hypothesis would have it, and gives the p-value.
- `effects` says how strong the dependence is, and where.
"""

"""The estimators as the papers write them, with full Gram matrices: oracle and speed baseline."""

import torch


def gaussian(x, y, lengthscale):
    squares = x.square().sum(1, keepdim=True) + y.square().sum(1) - 2 * x @ y.T
    return torch.exp(-squares / (2 * lengthscale**2))


def off_diagonal(matrix):
    return matrix - torch.diag(matrix.diagonal())


def ridge_inverse(gram, ridge):
    return torch.linalg.inv(gram + ridge * torch.eye(len(gram)).to(gram))


class Embedding:
    """Kernel ridge regression from ``given`` to the nuisance's Gaussian features."""

    def __init__(self, nuisance, given, nuisance_scale, given_scale, ridge):
        self.nuisance, self.given = nuisance, given
        self.nuisance_scale, self.given_scale = nuisance_scale, given_scale
        self.nuisance_gram = gaussian(nuisance, nuisance, nuisance_scale)
        self.given_gram = gaussian(given, given, given_scale)
        self.inverse = ridge_inverse(self.given_gram, ridge)

    def residual_gram(self, nuisance, given):
        weights = self.inverse @ gaussian(self.given, given, self.given_scale)
        cross = weights.T @ gaussian(self.nuisance, nuisance, self.nuisance_scale)
        own = gaussian(nuisance, nuisance, self.nuisance_scale)
        return own - cross - cross.T + weights.T @ (self.nuisance_gram @ weights)

    def pair_weights(self, nuisance, given):
        return gaussian(given, given, self.given_scale) * self.residual_gram(nuisance, given)

    def leave_one_out_error(self):
        hat = self.given_gram @ self.inverse
        smoothed = hat @ self.nuisance_gram
        errors = 1 - 2 * smoothed.diagonal() + (smoothed * hat).sum(1)
        return (errors / (1 - hat.diagonal()).square()).mean()


def u_statistic(first, second):
    n = len(first)
    return off_diagonal(first * second).sum() / (n * (n - 1))


def unbiased_hsic(first, second):
    n, first, second = len(first), off_diagonal(first), off_diagonal(second)
    totals = first.sum() * second.sum() / ((n - 1) * (n - 2))
    rows = 2 * first.sum(1) @ second.sum(1) / (n - 2)
    return ((first * second).sum() + totals - rows) / (n * (n - 3))


def residual_maker(given_gram, ridge):
    return ridge * ridge_inverse(given_gram, ridge)


def kci(feature_gram, given_gram, pair_weights, ridge):
    maker = residual_maker(given_gram, ridge)
    return u_statistic(maker @ feature_gram @ maker, pair_weights)


def hscic(feature_gram, nuisance_gram, given_gram, ridge):
    w = ridge_inverse(given_gram, ridge) @ given_gram
    a, b = feature_gram @ w, nuisance_gram @ w
    joint = (w * ((feature_gram * nuisance_gram) @ w)).sum(0)
    return (joint - 2 * (w * a * b).sum(0) + (w * a).sum(0) * (w * b).sum(0)).mean()

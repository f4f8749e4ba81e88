"""The recipes as a careful user would write them without this library. All take fp32 [L, N, D]."""

import functools
from unittest import mock

import torch
from torch.nn.functional import normalize


def fit_caa(positive, negative):
    return normalize(positive.mean(1) - negative.mean(1), dim=-1)


def _take_power_step(v, c):
    return normalize(torch.bmm(torch.bmm(v, c.mT), c), dim=-1)


def fit_pca(positive, negative, step=_take_power_step):
    c = positive - negative
    mean = c.mean(1, keepdim=True)
    c -= mean
    v = normalize(mean, dim=-1)
    for _ in range(64):
        v = step(v, c)
    return (v * (v * mean).sum(-1, keepdim=True).sign())[:, 0]


def _list_learning_rates():
    return [0.1 / (1 + 0.01 * t) for t in range(300)]


def _stack_sides(positive, negative):
    labels = torch.arange(2 * positive.shape[1], device=positive.device) < positive.shape[1]
    return torch.cat([positive, negative], 1), labels.float(), torch.zeros_like(positive[:, :1])


def fit_logistic(positive, negative):
    x, y, w = _stack_sides(positive, negative)
    for rate in _list_learning_rates():  # w is a row: on a CPU the column form is several times slower
        residuals = torch.bmm(w, x.mT).sigmoid_().sub_(y)
        w.baddbmm_(residuals, x, beta=1 - rate * 1e-4, alpha=-rate / len(y))
    return normalize(w[:, 0], dim=-1)


def _take_logistic_step(w, x, y, rate):
    return w - rate * (torch.bmm(torch.bmm(w, x.mT).sigmoid() - y, x) / len(y) + 1e-4 * w)


@functools.cache
def _compile_once(function):
    return torch.compile(function, dynamic=False)


def fit_compiled_logistic(positive, negative):
    x, y, w = _stack_sides(positive, negative)
    for rate in torch.tensor(_list_learning_rates(), device=x.device)[:, None]:
        w = _compile_once(_take_logistic_step)(w, x, y, rate)
    return normalize(w[:, 0], dim=-1)


def _block_by_cache(fit):
    """A layer per thread at a time, so that a CPU's cache holds the rows through every step."""

    def grouped(*sides):
        groups = zip(*(side.split(torch.get_num_threads()) for side in sides), strict=True)
        return torch.cat([fit(*group) for group in groups])

    return grouped


def _map_over_layers(fit_one):
    def fit(positive, negative):
        pairs = zip(positive.cpu().numpy(), negative.cpu().numpy(), strict=True)
        return normalize(torch.stack([torch.from_numpy(fit_one(p, n)) for p, n in pairs]), dim=-1).to(
            positive
        )

    return fit


@_map_over_layers
def fit_sklearn_pca(positive, negative):
    from sklearn.decomposition import PCA

    component = PCA(n_components=1).fit(positive - negative).components_[0]
    return component if component @ (positive - negative).mean(0) >= 0 else -component


@_map_over_layers
def fit_sklearn_logistic(positive, negative):
    """Another algorithm: L-BFGS to convergence under its own penalty, where the recipe takes 300 steps."""
    import numpy as np
    from sklearn.linear_model import LogisticRegression

    labels = np.repeat([1, 0], len(positive))
    return LogisticRegression(fit_intercept=False).fit(np.concatenate([positive, negative]), labels).coef_[0]


PEERS = {
    "batched torch": {"caa": fit_caa, "pca": fit_pca, "logistic": fit_logistic},
    "cache-blocked torch": {
        "caa": _block_by_cache(fit_caa),
        "pca": _block_by_cache(fit_pca),
        "logistic": _block_by_cache(fit_logistic),
    },
    "torch.compile": {
        "caa": lambda positive, negative: _compile_once(fit_caa)(positive, negative),
        "pca": lambda positive, negative: fit_pca(positive, negative, _compile_once(_take_power_step)),
        "logistic": fit_compiled_logistic,
    },
    "scikit-learn": {"caa": fit_caa, "pca": fit_sklearn_pca, "logistic": fit_sklearn_logistic},
}


def run_sweep(methods, positive, negative):
    """The 80/20 selection and the refit. Returns the winner's direction."""
    cut = 4 * positive.shape[1] // 5
    directions = torch.stack([fit(positive[:, :cut], negative[:, :cut]) for fit in methods.values()], 1)
    s = torch.bmm(directions, (positive[:, cut:] - negative[:, cut:]).mT).flatten(0, 1)
    scores = torch.stack([(s > 0).float().mean(1), s.mean(1)], 1).tolist()
    layer, method = divmod(scores.index(max(scores)), len(methods))
    return list(methods.values())[method](positive[layer : layer + 1], negative[layer : layer + 1])[0]


def get_peer_function(peer, work):
    return functools.partial(run_sweep, PEERS[peer]) if work == "sweep" else PEERS[peer][work]


def compile_all_shapes(run):
    """Let torch.compile see every shape, without waiting for 300 steps."""
    with mock.patch(f"{__name__}._list_learning_rates", lambda: [0.1, 0.1]):
        run()

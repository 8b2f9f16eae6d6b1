"""DreamerV3's losses as pure functions of tensors, for use with any network.

No function averages: each returns one value per leading index, ready to mask or weight.
"""

import torch
from torch import Tensor
from torch.nn import functional

__all__ = [
    "continue_loss",
    "kl_loss",
    "lambda_return",
    "symexp",
    "symlog",
    "symlog_loss",
    "twohot_loss",
    "twohot_mean",
]

_BIN_LIMIT = 20.0
_VECTOR_LANES = 16


def symlog(x: Tensor) -> Tensor:
    """sign(x) · ln(1 + |x|)."""
    x = _as_float(x)
    sign = _sign(x)
    return sign * torch.log1p(sign * x)


def symexp(x: Tensor) -> Tensor:
    """sign(x) · (exp(|x|) - 1), the inverse of `symlog`."""
    x = _as_float(x)
    sign = _sign(x)
    return sign * torch.expm1(sign * x)


def twohot_loss(logits: Tensor, target: Tensor, *, linear: bool = False) -> Tensor:
    """Cross-entropy against the two-hot encoding of symlog(target): [..., bins], [...] -> [...].

    The bins are evenly spaced over [-20, 20], and a target beyond them counts as the end bin.
    With `linear`, as in today's DreamerV3, the two weights interpolate the target itself between
    the symexp of its bins. No gradient flows to the target.
    """
    _require_shape("target", target, logits.shape[:-1])
    return twohot_losses(logits, target.unsqueeze(-1), linear)


def twohot_mean(logits: Tensor, *, linear: bool = False) -> Tensor:
    """The prediction of a two-hot head, symexp of the expected bin: [..., bins] -> [...].

    With `linear`, for a head that was trained so, it is the expected symexp of the bin. That is
    unbiased: a reward of 100 with chance 0.1 gives 10, and not 0.59.
    """
    probs = _as_float(logits).softmax(-1)
    half = probs.shape[-1] // 2
    bins = _bins(probs)[-half:]
    # Mirrored bins cancel before the sum, so a head that starts at zero predicts exactly zero.
    excess = probs[..., -half:] - probs[..., :half].flip(-1)
    return (excess * symexp(bins)).sum(-1) if linear else symexp((excess * bins).sum(-1))


def symlog_loss(prediction: Tensor, target: Tensor) -> Tensor:
    """Σ (prediction - symlog(target))² over all but the first two axes: [B, T, ...] -> [B, T]."""
    _require_shape("target", target, prediction.shape)
    prediction = _as_float(prediction)
    error = prediction - symlog(target).to(prediction.dtype)
    return error.square().unsqueeze(-1).flatten(2).sum(-1)


def continue_loss(logit: Tensor, is_terminal: Tensor) -> Tensor:
    """Bernoulli cross-entropy of `logit` against 1 - is_terminal: [...] -> [...]."""
    _require_shape("is_terminal", is_terminal, logit.shape)
    logit = _as_float(logit)
    target = 1 - is_terminal.to(logit.dtype)
    return functional.binary_cross_entropy_with_logits(logit, target, reduction="none")


def kl_loss(
    posterior_logits: Tensor,
    prior_logits: Tensor,
    *,
    dynamics_scale: float = 0.5,
    representation_scale: float = 0.1,
    free_nats: float = 1.0,
    unimix: float = 0.01,
) -> Tensor:
    """The dynamics and representation losses together: [..., latents, classes] -> [...].

        dynamics_scale · max(free_nats, KL(stopgrad(posterior) ‖ prior))
        + representation_scale · max(free_nats, KL(posterior ‖ stopgrad(prior)))

    Pass raw logits: each categorical is mixed with a share `unimix` of the uniform one here.
    Both divergences are summed over the latents before the max.
    """
    _require_shape("prior_logits", prior_logits, posterior_logits.shape)
    posterior = _mixed_log_probs(posterior_logits, unimix)
    prior = _mixed_log_probs(prior_logits, unimix)
    dynamics = _divergence(posterior.detach(), prior).clamp(min=free_nats)
    representation = _divergence(posterior, prior.detach()).clamp(min=free_nats)
    return dynamics_scale * dynamics + representation_scale * representation


def lambda_return(
    reward: Tensor, value: Tensor, discount: Tensor, lambda_: float | Tensor = 0.95
) -> Tensor:
    """The λ-return from every state but the last, time first: [T, ...] -> [T - 1, ...].

        G[t] = reward[t+1] + discount[t+1] · ((1 - λ) · value[t+1] + λ · G[t+1])

    with G[T-1] = value[T-1]. `reward[t]` and `discount[t]` belong to arriving at state t, as in a
    dataset's rows, so their first entries are not used. A tensor gives each state a λ of its own:
    0 at an episode's last row keeps the next episode out of the return.
    """
    _require_shape("reward", reward, value.shape)
    _require_shape("discount", discount, value.shape)
    immediate = reward + discount * (1 - lambda_) * value
    steps = list(zip(immediate.unbind(), (discount * lambda_).unbind(), strict=True))
    returns = [value[-1]]
    for gained, carried in reversed(steps[1:]):
        returns.append(gained + carried * returns[-1])
    return torch.stack(returns[::-1])[:-1]


def twohot_losses(logits: Tensor, targets: Tensor, linear: bool) -> Tensor:
    """The sum of `twohot_loss` over the last axis of `targets`, for the cost of one softmax."""
    log_probs = _as_float(logits).log_softmax(-1)
    last = logits.shape[-1] - 1
    targets = _as_float(targets.detach())
    value = symlog(targets).to(log_probs.dtype)
    position = ((value / _BIN_LIMIT + 1) * (last / 2)).clamp(0, last)
    # A NaN target must give a NaN loss, through the weight, and not an index out of range.
    below = position.nan_to_num().long().clamp(max=last - 1)
    if linear:
        bins = symexp(_bins(log_probs))
        weight = ((targets - bins[below]) / bins.diff()[below]).clamp(0, 1).to(log_probs.dtype)
    else:
        weight = position - below
    chosen = log_probs.gather(-1, torch.cat([below, below + 1], -1))
    return (chosen * torch.cat([weight - 1, -weight], -1)).sum(-1)


def _bins(like: Tensor) -> Tensor:
    """The places of the bins along the last axis, exactly symmetric about zero."""
    last = like.shape[-1] - 1
    steps = torch.arange(last + 1, dtype=like.dtype, device=like.device)
    return (steps - last / 2) * (2 * _BIN_LIMIT / last)


def _as_float(x: Tensor) -> Tensor:
    """Half precision cannot place a value among 255 bins, so it widens too."""
    return x if x.dtype == torch.float64 else x.float()


def _sign(x: Tensor) -> Tensor:
    """±1 and never 0: with `torch.sign`, the slope of symlog at 0 would be 0 instead of 1."""
    return torch.ones_like(x).copysign(x.detach())


def _mixed_log_probs(logits: Tensor, unimix: float) -> Tensor:
    logits = _as_float(logits)
    if not unimix:
        return logits.log_softmax(-1)
    return mixed_probs(logits, unimix).log()


def mixed_probs(logits: Tensor, unimix: float) -> Tensor:
    """Probabilities over the last axis, of which the share `unimix` is uniform."""
    logits, classes = _as_float(logits), logits.shape[-1]
    if logits.is_cpu and classes < _VECTOR_LANES and logits.ndim > 1:
        # torch's CPU kernel is twenty times slower along a last axis this short.
        probs = logits.movedim(-1, 0).softmax(0).movedim(0, -1)
    else:
        probs = logits.softmax(-1)
    return probs * (1 - unimix) + unimix / classes


def _divergence(log_p: Tensor, log_q: Tensor) -> Tensor:
    return (log_p.exp() * (log_p - log_q)).sum((-2, -1))


def _require_shape(name: str, x: Tensor, shape: torch.Size) -> None:
    """Broadcasting [B, T, 1] against [B, T] would give a wrong loss without a word."""
    if x.shape != shape:
        raise ValueError(f"{name} has shape {list(x.shape)}, expected {list(shape)}")

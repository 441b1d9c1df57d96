"""The optimizer and the weight average of the encoder and of the `standard` generator."""

import copy
from collections import defaultdict
from typing import Any, Protocol

import torch
from torch import Tensor, nn

_WARMUP_STEPS = 100


class Stateful(Protocol):
    """A network or an optimizer, whose state a checkpoint holds."""

    def state_dict(self) -> dict[str, Any]: ...

    def load_state_dict(self, state: dict[str, Any], /) -> object: ...


class Muon(torch.optim.Optimizer):
    """Momentum with orthogonalized updates, scaled to the root mean square of AdamW's.

    Unlike `torch.optim.Muon`, it takes convolution filters, and runs parameters of equal shape as one batch.
    """

    def __init__(self, parameters: list[Tensor], weight_decay: float) -> None:
        groups = defaultdict(list)
        for parameter in parameters:
            groups[parameter.shape].append(parameter)
        defaults = {"lr": 0.0, "weight_decay": weight_decay, "momentum": 0.0}
        super().__init__([{"params": group} for group in groups.values()], defaults)

    @torch.no_grad()
    def step(self, closure: Any = None) -> Any:
        for group in self.param_groups:
            parameters = group["params"]
            gradients = torch.stack([parameter.grad for parameter in parameters]).flatten(2)
            group["momentum"] = 0.95 * group["momentum"] + gradients
            update = _orthogonalize_matrices(gradients + 0.95 * group["momentum"]).reshape(-1, *parameters[0].shape)
            step_size = group["lr"] * 0.2 * max(gradients.shape[1:]) ** 0.5
            torch._foreach_mul_(parameters, 1 - group["lr"] * group["weight_decay"])
            torch._foreach_add_(parameters, list(update), alpha=-step_size)


def _orthogonalize_matrices(matrices: Tensor) -> Tensor:
    """Move the singular values of each matrix near 1, by five Newton-Schulz iterations."""
    is_tall = matrices.shape[1] > matrices.shape[2]
    result = matrices.mT if is_tall else matrices
    result = result / (result.norm(dim=(1, 2), keepdim=True) + 1e-12)
    result = result.bfloat16() if result.is_cuda else result
    for _ in range(5):
        gram = result @ result.mT
        result = torch.baddbmm(result, torch.baddbmm(gram, gram, gram, beta=-4.775, alpha=2.0315), result, beta=3.4445)
    return (result.mT if is_tall else result).float()


class ModelOptimizer:
    """Updates `model` by Muon for its dense layers, if `use_muon` is set, and by AdamW for the rest.

    Parameters with "head" in their name learn at `head_scale` times the rate.
    """

    def __init__(
        self,
        model: nn.Module,
        weight_decay: float,
        betas: tuple[float, float],
        max_gradient_norm: float,
        use_muon: bool = True,
        head_scale: float = 1.0,
    ) -> None:
        groups: dict[str, list[Tensor]] = defaultdict(list)
        trainable = {name: parameter for name, parameter in model.named_parameters() if parameter.requires_grad}
        for name, parameter in trainable.items():
            if "head" in name:
                groups["head"].append(parameter)
            elif parameter.ndim == 1:
                groups["vector"].append(parameter)
            elif use_muon and parameter.shape[1] >= 16 and len(parameter) > 1:
                groups["dense"].append(parameter)
            else:
                groups["filter"].append(parameter)
        settings = {"head": {"lr_scale": head_scale}, "vector": {"weight_decay": 0.0}, "filter": {}}
        adam_groups = [{"params": groups[kind], **values} for kind, values in settings.items() if groups[kind]]
        self.optimizers: list[torch.optim.Optimizer] = [
            torch.optim.AdamW(adam_groups, 0.0, betas, weight_decay=weight_decay, foreach=True)
        ]
        if groups["dense"]:
            self.optimizers.append(Muon(groups["dense"], weight_decay))
        self.step_count = 0
        self._parameters = list(trainable.values())
        self._max_gradient_norm = max_gradient_norm

    def state_dict(self) -> dict[str, Any]:
        return {"step_count": self.step_count, "optimizers": [optimizer.state_dict() for optimizer in self.optimizers]}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.step_count = state["step_count"]
        for optimizer, optimizer_state in zip(self.optimizers, state["optimizers"], strict=True):
            optimizer.load_state_dict(optimizer_state)

    def minimize_loss(self, loss: Tensor, learning_rate: float) -> None:
        """Take one step on `loss`. The first steps use a fraction of `learning_rate`."""
        loss.backward(inputs=self._parameters)
        nn.utils.clip_grad_norm_(self._parameters, self._max_gradient_norm)
        self.step_count += 1
        for optimizer in self.optimizers:
            for group in optimizer.param_groups:
                group["lr"] = learning_rate * min(1, self.step_count / _WARMUP_STEPS) * group.get("lr_scale", 1.0)
            optimizer.step()
            optimizer.zero_grad()


class WeightAverage[Network: nn.Module]:
    """An exponential moving average of `model`, batch statistics included, that forgets at `min_rate` or faster."""

    def __init__(self, model: Network, min_rate: float) -> None:
        self.model = copy.deepcopy(model).eval().requires_grad_(False)
        self._averages = _get_float_tensors(self.model)
        self._sources = _get_float_tensors(model)
        self._min_rate = min_rate

    def update_weights(self, step_count: int) -> None:
        torch._foreach_lerp_(self._averages, self._sources, max(self._min_rate, 10 / (step_count + 9)))


def _get_float_tensors(model: nn.Module) -> list[Tensor]:
    return [tensor for tensor in model.state_dict().values() if tensor.is_floating_point()]

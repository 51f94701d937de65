"""The outputs of a training pass, with their targets and sample weights."""

import dataclasses
import functools
from collections.abc import Callable

from keras import ops

from keras_bayesreg._model.stateless import StatelessModel
from keras_bayesreg._types import Nest, Tensor
from keras_bayesreg._utils.tensor_ops import cast_like, upcast_to_float32
from keras_bayesreg.losses.evaluation import compute_loss_per_squared_error
from keras_bayesreg.losses.masking import copy_mask
from keras_bayesreg.losses.output_head import OutputHead
from keras_bayesreg.penalties.targets import Target


@dataclasses.dataclass(frozen=True)
class LabeledBatch:
    """A labeled batch after its forward pass.

    Attributes:
        network: The network, which has recorded that pass.
        heads: The outputs of the pass.
        targets: The targets, as `fit` takes them.
        sample_weight: The sample weights, as `fit` takes them, or None.
        mask_fns: By output index, a function that masks the invalid positions of an output whose
            loss accepts no weights per position.
    """

    network: StatelessModel
    heads: list[OutputHead]
    targets: Nest
    sample_weight: Nest
    mask_fns: dict[int, Callable] = dataclasses.field(default_factory=dict)

    def transform_targets(self, resolved: list[Target], xis: list[Tensor]) -> LabeledBatch:
        """Return the batch with its targets and weights transformed by `xis`, as its inputs are."""
        if not any(target.is_transformed for target in resolved):
            return self
        ts, weights = map(self.network.match_outputs, (self.targets, self.sample_weight))
        mask_fns: dict[int, Callable] = {}
        for i, target in enumerate(resolved):
            if ts[i] is not None and target.head.spec.loss is not None:
                ts[i], w = target.transform(ts[i], weights[i], xis)
                if w is weights[i] or target.supports_position_weights(ts[i], w):
                    weights[i] = w
                else:
                    mask_fns[i] = functools.partial(target.mask_output, w, ts[i])
        targets, sample_weight = map(self.network.pack_outputs, (ts, weights))
        return LabeledBatch(self.network, self.heads, targets, sample_weight, mask_fns)

    def get_loss_arguments(self, ys: list[Tensor] | None = None) -> tuple[Nest, Nest, Nest]:
        """Return `(y, y_pred, sample_weight)` for `compute_loss`. `ys` replaces the outputs."""
        ys = list(ys or (head.y for head in self.heads))
        for i, mask_fn in self.mask_fns.items():
            ys[i] = copy_mask(ys[i], mask_fn(ys[i]))
        return self.targets, self.network.pack_outputs(ys), self.sample_weight

    def compute_penalty_weights(self, resolved: list[Target], normalize: bool) -> list[Tensor]:
        """Return each output's sample weights times its loss weight.

        With `normalize`, they also average Ω over positions and convert it to the loss's units.
        """
        weights = []
        matched = map(self.network.match_outputs, (self.targets, self.sample_weight))
        for head, target, t, w in zip(self.heads, resolved, *matched, strict=True):
            w = upcast_to_float32(1.0 if w is None else w) * head.spec.loss_weight
            if normalize:
                num_positions = cast_like(ops.maximum(target.count_positions(), 1.0), w)
                w *= cast_like(compute_loss_per_squared_error(head, t), w) / num_positions
            weights.append(w)
        return weights

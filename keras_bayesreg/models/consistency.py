"""The loss on unlabeled examples: the average error (PRML 5.130) without true targets.

A classifier's target is its pseudo-label. Any other output must agree with its own prediction for
the untransformed input, which is transformed along with the input if it is a map or points.

Source: Sohn et al., 2020; Laine and Aila, 2017.
"""

from keras import ops

from keras_bayesreg._types import Nest, Tensor
from keras_bayesreg._utils.tensor_ops import cast_like, upcast_to_float32
from keras_bayesreg.losses.compile_config import CompiledLossConfig
from keras_bayesreg.losses.evaluation import compute_loss_per_squared_error
from keras_bayesreg.losses.masking import apply_sequence_mask
from keras_bayesreg.losses.output_head import OutputHead
from keras_bayesreg.models.config import UNLABELED
from keras_bayesreg.models.labeled_batch import LabeledBatch
from keras_bayesreg.penalties.targets import Target, resolve_targets
from keras_bayesreg.penalties.transformed_inputs import TransformedInputs


def compute_unlabeled_loss(
    batch: LabeledBatch,
    loss_config: CompiledLossConfig,
    unlabeled: dict[str, Nest],
    inputs: TransformedInputs | None,
    target_kinds: Nest,
    on: str,
) -> tuple[Tensor, Tensor]:
    """Return the mean loss on an unlabeled batch, and the mean confidence of its targets.

    Each pass uses the batch statistics of the labeled `batch`, so unlabeled examples do not change
    those of a `BatchNormalization`.

    Args:
        batch: The labeled batch of the same step.
        loss_config: The compiled losses.
        unlabeled: The unlabeled part of the batch, from `RelabelingCallback.read_batch`.
        inputs: The transforms, or None.
        target_kinds: The `targets` argument of the model.
        on: Its `on` argument.
    """
    network, x = batch.network, unlabeled["inputs"]
    trained = [i for i, head in enumerate(batch.heads) if head.spec.loss is not None]
    consistency_indices = [i for i in trained if str(i) not in unlabeled] if inputs else []
    if inputs:
        inputs = inputs.with_batch(x)
        xis = inputs.sample_parameters()
        inputs = inputs.with_batch(inputs.apply_transforms(xis))
    heads = loss_config.make_heads(network, network(inputs.batch if inputs else x))

    terms = {
        i: _compute_pseudo_label_loss(heads[i], unlabeled[str(i)])
        for i in trained
        if str(i) in unlabeled
    }
    if inputs and consistency_indices:
        clean_heads = loss_config.make_heads(network, network(x))
        targets = resolve_targets(network, heads, inputs, target_kinds, on)
        ts = network.match_outputs(batch.targets)
        for i in consistency_indices:
            units = compute_loss_per_squared_error(batch.heads[i], ts[i])
            terms[i] = _compute_consistency_loss(targets[i], clean_heads[i], xis, units)
    loss = 0.0
    for i, (term, _) in terms.items():
        ramp = unlabeled["pseudo_label_ramp" if str(i) in unlabeled else "consistency_ramp"][0]
        loss += heads[i].spec.loss_weight * cast_like(ramp, term) * term
    return loss, sum(term[1] for term in terms.values()) / len(terms)


def compute_probabilities(head: OutputHead) -> Tensor:
    """Return the class probabilities of a classifier's output, in at least float32."""
    z = upcast_to_float32(head.scores)
    return ops.softmax(z, head.spec.channel_axis) if head.spec.is_categorical else ops.sigmoid(z)


def _compute_pseudo_label_loss(head: OutputHead, q: Tensor) -> tuple[Tensor, Tensor]:
    """Return the cross-entropy against `q`, with shape (batch, problems, classes)."""
    z = upcast_to_float32(head.scores)
    z = ops.reshape(z, (ops.shape(z)[0], q.shape[1], -1))
    if not head.spec.is_categorical:
        z = ops.concatenate([ops.zeros_like(z), z], axis=-1)
    q = cast_like(q, z)
    loss = -ops.mean(ops.sum(q * ops.log_softmax(z), axis=-1))
    return loss, ops.mean(ops.divide_no_nan(ops.max(q, axis=-1), ops.sum(q, axis=-1)))


def _compute_consistency_loss(
    target: Target, clean_head: OutputHead, xis: list[Tensor], units: Tensor
) -> tuple[Tensor, Tensor]:
    """Return the squared error, or the cross-entropy on confident labels, and the counted share."""
    head, spec = target.head, target.head.spec
    if spec.is_classifier:
        p, valid = target.transform(ops.stop_gradient(compute_probabilities(clean_head)), None, xis)
        z, axis = upcast_to_float32(head.scores), spec.channel_axis
        # A network that is trained on smoothed labels never exceeds those.
        smoothing = spec.loss_options.get("label_smoothing", 0.0)
        num_classes = z.shape[axis] if spec.is_categorical else 2
        threshold = (1 - smoothing) * UNLABELED.confidence_threshold + smoothing / num_classes
        if spec.is_categorical:
            labels = cast_like(p > threshold, z)
            losses = -ops.sum(labels * ops.log_softmax(z, axis), axis, keepdims=True)
            weights = ops.sum(labels, axis, keepdims=True)
        else:
            losses = ops.softplus(ops.where(p > 0.5, -z, z))
            weights = cast_like(ops.maximum(p, 1 - p) > threshold, z)
    else:
        # The gradient flows through both predictions. With a fixed one, their errors would grow.
        y, valid = target.transform(upcast_to_float32(clean_head.y), None, xis)
        losses = ops.square(upcast_to_float32(head.y) - y)
        losses *= cast_like(units, losses)
        weights = ops.ones_like(losses)
    weights *= cast_like(target.broadcast_weights(1.0 if valid is None else valid), weights)
    weights = apply_sequence_mask(weights, head.y)
    return ops.mean(weights * losses), ops.mean(weights)

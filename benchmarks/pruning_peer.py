"""The Torch-Pruning baseline: a Keras convolutional network in PyTorch, pruned by group magnitude."""

import math

import numpy as np
import torch
import torch_pruning
from torch import nn

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"


class TorchNetwork(nn.Module):
    """The same function and weights as a `Graph`, with channels first."""

    def __init__(self, graph):
        super().__init__()
        self.graph = graph
        self.steps = nn.ModuleList(convert_node(node) for node in graph.nodes)

    def forward(self, x):
        modules = dict(zip(self.graph.nodes, self.steps, strict=True))
        return self.graph.run(x, lambda node, inputs: modules[node](sum(inputs[1:], inputs[0])))[0]

    def predict(self, x, batch_size, verbose):
        with torch.no_grad():
            batches = np.array_split(x, math.ceil(len(x) / batch_size))
            return np.concatenate([self.eval()(convert_images(b)).cpu().numpy() for b in batches])


def convert_images(x):
    return torch.tensor(x, device=DEVICE).permute(0, 3, 1, 2)


def convert_node(node):
    layer = node.operation
    weights = [torch.tensor(weight.numpy()) for weight in getattr(layer, "weights", ())]
    match type(layer).__name__:
        case "Conv2D":
            size, _, num_inputs, num_outputs = weights[0].shape
            module = nn.Conv2d(num_inputs, num_outputs, size, layer.strides, bias=False)
            module.weight.data = weights[0].permute(3, 2, 0, 1).contiguous()
            total = (size - layer.strides[0]) * (layer.padding == "same")
            return nn.Sequential(nn.ZeroPad2d(2 * (total // 2, total - total // 2)), module)
        case "BatchNormalization":
            module = nn.BatchNorm2d(len(weights[0]), layer.epsilon)
            module.weight.data, module.bias.data, module.running_mean, module.running_var = weights
            return module
        case "Dense":
            module = nn.Linear(*weights[0].shape)
            module.weight.data, module.bias.data = weights[0].T.contiguous(), weights[1]
            return module
        case "ZeroPadding2D":
            return nn.ZeroPad2d(layer.padding[0][0])
        case "MaxPooling2D":
            return nn.MaxPool2d(layer.pool_size, layer.strides)
        case "GlobalAveragePooling2D":
            return nn.Sequential(nn.AdaptiveAvgPool2d(1), nn.Flatten())
        case "ReLU" | "Activation":
            return nn.ReLU()
        case "Add" | "Dropout":
            return nn.Identity()
    raise ValueError(f"Cannot convert {layer} to PyTorch.")


def prune_and_fine_tune(graph, x, y, speedup, num_steps, learning_rate, batch_size):
    """Return the pruned and fine-tuned network, and its multiply-adds."""
    network, example = TorchNetwork(graph).to(DEVICE).eval(), convert_images(x[:1])

    def count_macs():
        counts = []
        linear = (m for m in network.modules() if isinstance(m, nn.Conv2d | nn.Linear))
        hooks = [
            m.register_forward_hook(lambda m, _, y: counts.append(y.numel() * m.weight[0].numel()))
            for m in linear
        ]
        network(example)
        for hook in hooks:
            hook.remove()
        return sum(counts)

    pruner = torch_pruning.pruner.GroupNormPruner(
        network,
        example,
        torch_pruning.importance.GroupMagnitudeImportance(p=2),
        pruning_ratio=0.99,
        iterative_steps=100,
        ignored_layers=[network.steps[-1]],
    )
    target_macs = count_macs() / speedup
    while count_macs() > target_macs:
        pruner.step()
    macs = count_macs()

    network = network.to(memory_format=torch.channels_last).train()
    optimizer = torch.optim.Adam(network.parameters())
    schedule = torch.optim.lr_scheduler.OneCycleLR(
        optimizer, learning_rate, num_steps, pct_start=0.05, cycle_momentum=False
    )
    order = np.concatenate(
        [np.random.permutation(len(y)) for _ in range(1 + num_steps * batch_size // len(y))]
    )
    for indices in order[: num_steps * batch_size].reshape(num_steps, batch_size):
        labels = torch.tensor(y[indices], device=DEVICE).long()
        optimizer.zero_grad()
        nn.functional.cross_entropy(network(convert_images(x[indices])), labels).backward()
        optimizer.step()
        schedule.step()
    return network, macs

"""The navigation network of Zhu et al., ICRA 2017."""

from collections.abc import Mapping

import torch
from torch import Tensor, nn

from toolkit.errors import InputError
from toolkit.models.architecture import Architecture
from toolkit.models.networks.layers import Layers
from toolkit.spaces import Spaces

HISTORY, GOAL, _SCENE = "observation/history", "observation/goal", "observation/scene"


class Siamese(nn.Module):
    """One layer embeds the recent views and the goal, one fuses them, and each scene has its own head."""

    state_size = 0

    def __init__(self, spaces: Spaces, architecture: Architecture) -> None:
        super().__init__()
        leaves = {leaf.key: leaf for leaf in spaces.leaves}
        if leaves.keys() != {HISTORY, GOAL, _SCENE}:
            raise InputError("--network siamese needs observations with history, goal and scene. Use towers.")
        if len(architecture.hidden) != 3 or architecture.core != "mlp":
            raise InputError("--network siamese needs three --hidden widths and --core mlp.")
        if architecture.encoder or architecture.critic_keys:
            raise InputError("--network siamese takes neither --encoder nor --critic-keys. Use towers.")
        embedding, fused, head = architecture.hidden
        features, times = leaves[HISTORY].shape
        scenes = int(leaves[_SCENE].space.n) if architecture.scene_heads else 1
        linear = Layers(architecture, orthogonal=True).linear
        self.embed = linear(features * times, embedding)
        self.fuse = linear(2 * embedding, fused)
        self.heads = nn.ModuleList(linear(fused, head) for _ in range(scenes))
        self.actors = nn.ModuleList(linear(head, spaces.output_width, gain=0.01) for _ in range(scenes))
        self.critics = nn.ModuleList(linear(head, 1, gain=1) for _ in range(scenes))

    def act(self, inputs: Mapping[str, Tensor]) -> tuple[Tensor, None]:
        return _own_scene(self.actors, self._features(inputs), inputs[_SCENE]), None

    def forward(self, inputs: Mapping[str, Tensor]) -> tuple[Tensor, Tensor]:
        features, scene = self._features(inputs), inputs[_SCENE]
        return _own_scene(self.actors, features, scene), _own_scene(self.critics, features, scene)

    def critic_parameters(self) -> list[nn.Parameter]:
        return list(self.critics.parameters())

    def _features(self, inputs: Mapping[str, Tensor]) -> list[Tensor]:
        both = torch.stack([inputs[HISTORY].flatten(-2), inputs[GOAL].flatten(-2)], -2)
        fused = self.fuse(self.embed(both).relu().flatten(-2)).relu()
        return [head(fused).relu() for head in self.heads]


def _own_scene(layers: nn.ModuleList, features: list[Tensor], scene: Tensor) -> Tensor:
    """Every head runs and one is picked, because a batch mixes scenes and a branch could not be traced."""
    outputs = [layer(part) for layer, part in zip(layers, features, strict=True)]
    if len(outputs) == 1:
        return outputs[0]
    index = scene[..., None, None].expand(*scene.shape, 1, outputs[0].shape[-1])
    return torch.stack(outputs, -2).gather(-2, index).squeeze(-2)

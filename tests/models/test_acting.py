import numpy as np
import pytest
import torch
from gymnasium.spaces import Box, Dict, Discrete

from toolkit.graphs.gpu import GpuOptions
from toolkit.models import ActorCritic
from toolkit.models.actor import Actor
from toolkit.models.architecture import Architecture
from toolkit.spaces import Spaces

SPACES = Spaces(
    Dict(a=Box(-9, 9, (2, 3)), b=Box(-9, 9, ())), Dict(c=Discrete(3), d=Box(-1, 1, (2,))), masked=True
)


def observations(rows):
    generator = np.random.default_rng(rows)
    empty = SPACES.empty_observations(rows)
    return {
        key: generator.normal(0, 9, a.shape).clip(0 if a.dtype == bool else None).astype(a.dtype)
        for key, a in empty.items()
    }


@pytest.mark.parametrize("normalize", [False, True])
def test_acting_in_numpy_equals_torch_as_the_weights_change_and_move(normalize):
    model = ActorCritic(SPACES, Architecture(activation=("tanh", "relu"), normalize=normalize))
    acting, inputs = Actor(model, 5), observations(5)
    assert acting._in_numpy
    for moves in (False, False, True):
        for parameter in model.parameters() if moves else ():
            parameter.data = parameter.data.clone()
        for tensor in model.state_dict().values():
            tensor += torch.randn_like(tensor) / 10
        expected = (
            model.outputs({key: torch.from_numpy(array) for key, array in inputs.items()})[0].detach().numpy()
        )
        np.testing.assert_allclose(acting.act(inputs, None)["outputs"], expected, rtol=1e-4, atol=1e-5)


@pytest.mark.cuda
@pytest.mark.parametrize("core", ["mlp", "lstm"])
def test_graphed_inference_equals_eager_for_any_number_of_rows(core):
    model = ActorCritic(SPACES, Architecture(core=core)).cuda()
    eager, graphed = Actor(model, 6), Actor(model, 6, GpuOptions(pin_memory=True, cuda_graphs=True))
    for rows in (6, 6, 2, 1):
        model.network.actor[-1].bias.data += 0.1
        eager.state, graphed.state = eager.state[:rows], graphed.state[:rows]
        torch.testing.assert_close(*(side.act(observations(rows), None) for side in (graphed, eager)))

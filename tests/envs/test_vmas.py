import numpy as np
import pytest
import torch
from torchrl.envs import StepCounter, VecNormV2, VmasEnv

import toolkit
from toolkit import InputError
from toolkit.envs import EnvSource
from toolkit.envs.vector import make_batch
from toolkit.recipes import mappo, ppo
from toolkit.spaces.joint import REWARDS, TERMINATED, TRUNCATED

pytestmark = pytest.mark.slow


def random_rows(spaces, generator, size):
    if spaces.continuous:
        return generator.uniform(-1, 1, (size, spaces.continuous)).astype(np.float32)
    return generator.integers(spaces.choices, size=(size, len(spaces.choices)))


@pytest.mark.parametrize("continuous", [True, False])
def test_each_agent_gets_what_vmas_gives_it_and_a_time_limit_is_no_termination(continuous):
    import vmas

    options = {"scenario": "simple_tag", "max_steps": 4, "continuous_actions": continuous}
    source, generator = EnvSource(VmasEnv, options), np.random.default_rng(0)
    theirs = vmas.make_env(**options, num_envs=3, dict_spaces=True)
    ours, spaces = make_batch(source, [7, 8, 9]), source.spaces
    theirs.reset(seed=7)
    prey = 0
    for number in range(1, 5):
        actions = random_rows(spaces, generator, 3)
        given = {name: torch.tensor(own) for name, own in spaces.vector_actions(actions).items()}
        observations, rewards, *_ = theirs.step(given)
        step, prey = ours.step(actions), prey + rewards["agent_0"]
        for index, name in enumerate(spaces.agents):
            np.testing.assert_array_equal(
                step.observations[f"observation/{name}/observation"], observations[name]
            )
            np.testing.assert_array_equal(step.observations[REWARDS][:, index], rewards[name])
        assert step.truncated.tolist() == [number == 4] * 3
        assert (step.observations[TRUNCATED] == (number == 4)).all()
        assert not step.terminated.any()
        assert not step.observations[TERMINATED].any()
    assert list(spaces.groups) == ["adversary", "agent"]
    assert [episode["return_agent"] for episode in ours.take_episodes()] == pytest.approx(prey.tolist())


def test_another_env_in_the_process_does_not_move_its_stream():
    source = EnvSource(VmasEnv, {"scenario": "navigation", "max_steps": 1})

    def second_start(meanwhile):
        envs = make_batch(source, [1, 2])
        meanwhile()
        envs.step(np.zeros((2, source.spaces.continuous), np.float32))
        return envs.observations

    np.testing.assert_equal(second_start(lambda: None), second_start(lambda: make_batch(source, [5])))


def test_mappo_learns_to_navigate(tmp_path):
    kwargs = {"scenario": "navigation", "n_agents": 2, "max_steps": 50, "collisions": False}
    settings = {"envs": 128, "steps": 25, "frames": 64_000, "minibatch": 1_600, "epochs": 8, "lr": 3e-3}
    config = mappo.Config(
        env=VmasEnv, env_kwargs=kwargs, collector="inline", eval_episodes=8, out=tmp_path, **settings
    )
    assert mappo.train(config).evaluation["return_mean"] > 1  # standing still scores 0


def test_agents_of_unlike_shapes_in_one_group_train_in_workers(cli):
    line = "train mappo --env torchrl.envs:VmasEnv --env-kwargs scenario=simple_speaker_listener max_steps=5"
    status, _, errors = cli(f"{line} --envs 4 --steps 5 --frames 40 --workers 2 --eval-episodes 2")
    assert status == 0, errors
    assert toolkit.check_env(VmasEnv, env_kwargs={"scenario": "balance", "max_steps": 5}).errors == []


def test_what_it_cannot_do_is_refused(tmp_path):
    def made(num_envs, transform):
        return VmasEnv("balance", num_envs=num_envs).append_transform(transform())

    def normalized(num_envs):
        return made(num_envs, lambda: VecNormV2([("agents", "observation")], reduce_batch_dims=True))

    assert EnvSource(lambda num_envs: made(num_envs, lambda: StepCounter(3))).team.state is None
    with pytest.raises(InputError, match="would not be saved"):
        EnvSource(normalized)
    settings = {"env": VmasEnv, "env_kwargs": {"scenario": "balance"}, "out": tmp_path}
    with pytest.raises(InputError, match="Use the recipe mappo"):
        ppo.train(ppo.Config(**settings))
    for collector in ("torchrl", "device"):
        with pytest.raises(InputError, match="Choose another"):
            mappo.train(mappo.Config(**settings, collector=collector))

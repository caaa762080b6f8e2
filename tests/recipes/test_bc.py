"""Recording decisions, cloning them, and starting from the clone."""

import gymnasium
import numpy as np
import pytest
import torch
from gymnasium.spaces import Box, Discrete

import toolkit
from tests.helpers import last_checkpoint, random_decisions, rows, small_config
from tests.tiny_envs import Counter, Everything, Match, Recall
from toolkit.collect import Decisions
from toolkit.envs import EnvSource
from toolkit.models import Spaces
from toolkit.parallel import Ranks
from toolkit.recipes import bc, csac, dqn, ppo, sac, td3

SMALL = {
    "hidden": (16,),
    "envs": 1,
    "steps": 256,
    "frames": 8192,
    "minibatch": 64,
    "lr": 0.02,
    "eval_episodes": 8,
}
SEEN = np.random.default_rng(0).normal(size=(300, 3)).astype(np.float32)


def clone(out, data, **settings):
    return bc.train(bc.Config(**SMALL | settings, data=data, out=out / "clone"))


def saved(folder, **arrays):
    np.savez(folder / "data.npz", **arrays)
    return folder / "data.npz"


@pytest.fixture(scope="module")
def pendulum(tmp_path_factory):
    folder = tmp_path_factory.mktemp("pendulum")
    return clone(
        folder,
        saved(folder, observations=5 + SEEN, actions=SEEN[:, 2].clip(-1.8, 1.8)),
        env="Pendulum-v1",
        eval_episodes=1,
    )


def test_it_clones_continuous_actions_over_their_whole_range(pendulum):
    assert pendulum.policy.act_batch([[5, 5, 6.5], [5, 5, 4.5]]).ravel() == pytest.approx(
        [1.5, -0.5], abs=0.15
    )
    assert rows(pendulum.path)[-1]["validation_error"] < 0.1


def test_the_held_out_rows_are_the_last_and_are_never_trained_on(tmp_path):
    signs = np.sign(SEEN[:, :1])
    actions = np.where(signs[:, 0] > 0, 0, -1)
    actions[-30:] = -1 - actions[-30:]
    result = clone(tmp_path, saved(tmp_path, observations=signs, actions=actions), env=Match)
    assert (result.evaluation["return_mean"], rows(result.path)[-1]["validation_accuracy"]) == (1, 0)


def test_each_row_comes_once_a_lap_also_after_a_resume(tmp_path):
    file = saved(tmp_path, observations=np.arange(10), actions=np.zeros(10))
    data = Decisions(str(file), Spaces(Box(0, 9, (1,)), Discrete(2)), 3, 0.2, seed=0)
    data.start(0)
    seen = torch.cat([data.collect().batch["observation"] for _ in range(8)]).view(3, 8)
    assert seen.sort().values.tolist() == [list(range(8))] * 3
    data.start(9)
    assert data.collect().batch["observation"].flatten().tolist() == seen[1, 1:4].tolist()


@pytest.mark.parametrize("recipe", [ppo, sac, csac, td3])
def test_a_run_that_starts_from_the_clone_takes_its_network_and_its_actions(tmp_path, pendulum, recipe):
    own = {"collector": "inline"} if recipe is ppo else {"warm_up": 8}
    options = {"env": "Pendulum-v1", "envs": 1, "steps": 8, "frames": 8, "lr": 0, "eval_episodes": 1}
    started = []

    def at_the_start(run, *arguments, batches=recipe.Run.batches, **keywords):
        started.append(toolkit.models.Policy(run._state.model).act_batch(5 + SEEN))
        return batches(run, *arguments, **keywords)

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(recipe.Run, "batches", at_the_start)
        recipe.train(recipe.Config(**options | own, init_from=pendulum, out=tmp_path))
    np.testing.assert_allclose(started[0], pendulum.policy.act_batch(5 + SEEN), atol=1e-4)


@pytest.mark.parametrize("recipe", [sac, dqn])
def test_so_does_one_with_discrete_actions_and_the_clone_plays_the_warm_up(tmp_path, recipe):
    start = clone(
        tmp_path, saved(tmp_path, observations=np.sign(SEEN[:, 0]), actions=(SEEN[:, 0] > 0) - 1), env=Match
    )
    result = recipe.train(
        recipe.Config(env=Match, frames=64, warm_up=63, replay_size=200, init_from=start, out=tmp_path / "b")
    )
    assert result.evaluation["return_mean"] == 1
    assert recipe is dqn or rows(result.path)[-1]["episode_return"] > 0.9


def test_a_start_that_cannot_fit_says_how_it_could(tmp_path, pendulum):
    with pytest.raises(toolkit.InputError, match="Use --hidden 16 --activation relu --normalize"):
        sac.train(sac.Config(init_from=pendulum, hidden=(8,), out=tmp_path / "a"))
    other = ppo.train(small_config(env="Pendulum-v1", frames=32, out=tmp_path / "ppo"))
    with pytest.raises(toolkit.InputError, match="must be trained with --squash-mean"):
        sac.train(sac.Config(init_from=other, out=tmp_path / "a"))


def test_a_recording_holds_whole_episodes_in_order(tmp_path):
    ppo.train(
        small_config(env=lambda: Counter(actions=Discrete(1, start=4)), frames=32, out=tmp_path / "run")
    )
    scores = toolkit.evaluate(
        tmp_path / "run",
        env=lambda: Counter(actions=Discrete(1, start=4)),
        episodes=18,
        record=tmp_path / "a.npz",
    )
    with np.load(tmp_path / "a.npz") as arrays:
        assert arrays["observations"].tolist() == [[0], [1], [2]] * 18
        assert arrays["actions"].tolist() == [4] * 54
        assert arrays["terminated"].tolist() == [False, False, True] * 18
        assert arrays["rewards"].sum() == sum(scores["returns"])


def test_a_recording_of_nested_masked_steps_is_cloned(cli, tmp_path):
    env = "--env tests.tiny_envs:Everything"
    ppo.train(small_config(env=Everything, ignore_keys=["note"], frames=32, out=tmp_path / "run"))
    assert cli(f"eval run {env} --episodes 40 --record steps.npz")[0] == 0
    assert "must name an .npz" in cli(f"eval run {env} --record steps.csv")[2]
    status, _, errors = cli(
        f"train bc {env} --ignore-keys note --data steps.npz --envs 1 --frames 4k --out clone"
    )
    assert status == 0, errors
    assert rows(tmp_path / "clone")[-1]["validation_accuracy"] > 0.8


@pytest.mark.parametrize("names", [("Observations", "ACTIONS"), ("obs", "acts")])
def test_other_spellings_and_shapes_give_the_same_clone(tmp_path, names):
    clean = {"observations": SEEN[:, :1], "actions": (SEEN[:, 0] > 0) - 1}
    messy = {names[0]: SEEN[:, 0].astype(float), names[1]: clean["actions"][:, None] * 1.0, "infos": [{}]}
    weights = []
    for name, arrays in (("clean", clean), ("messy", messy)):
        (folder := tmp_path / name).mkdir()
        weights.append(last_checkpoint(clone(folder, saved(folder, **arrays), env=Match, frames=256).path))
    torch.testing.assert_close(*(own["model_state_dict"] for own in weights), atol=0, rtol=0)


@pytest.mark.parametrize(
    ("arrays", "message"),
    [
        ({"observations": [0, 1]}, "no array actions. It has: observations"),
        ({"observations": [0, 1, 1], "actions": [0, 0]}, "2 and 3 rows"),
        ({"observations": [], "actions": []}, "0 rows"),
        ({"observations": [0], "actions": [0]}, "none is left"),
        ({"observations": SEEN[:2], "actions": [0, 0]}, r"needs numbers of shape \(rows, 1\)"),
        ({"observations": [0, np.nan], "actions": [0, 0]}, "row 1 of observations is NaN"),
        ({"observations": [0, 1], "actions": [0, 1]}, "row 1 of actions is not an action"),
        ({"observations": [0, 1], "actions": [-0.5, 0]}, "row 0 of actions is not an action"),
        ({"observations": [{}, {}], "actions": [0, 0]}, "Python objects"),
        (
            {"obs": [0, 1], "states": [0, 1], "actions": [0, 0]},
            "both obs and states could be the observations",
        ),
    ],
)
def test_bad_data_is_refused_by_its_cause(tmp_path, arrays, message):
    with pytest.raises(toolkit.InputError, match=message):
        clone(tmp_path, saved(tmp_path, **arrays), env=Match)
    assert not (tmp_path / "clone").exists()


def test_the_usual_name_wins_and_actions_in_other_units_are_refused(tmp_path):
    def read(actions):
        file = saved(tmp_path, observations=np.zeros(4), states=np.ones(4), actions=actions)
        return Decisions(str(file), Spaces(Box(-9, 9, (1,)), Box(-1, 1, (1,))), 1, 0, 0).training

    found = read([0, 1.5, -2.5, 0.5])
    assert (found["observation"].sum(), found["action"].flatten().tolist()) == (0, [0, 1, -1, 0.5])
    with pytest.raises(toolkit.InputError, match="75% of actions lie far outside"):
        read([0, 40, -25, 5])


def test_a_missing_or_foreign_file_is_named(cli, tmp_path):
    (tmp_path / "text.npz").write_text("a,b")
    for flags, message in (
        ("", "--data"),
        ("--data no.npz", "no such file"),
        ("--data text.npz", "not a whole .npz"),
    ):
        status, _, errors = cli(f"train bc {flags}")
        assert (status, message in errors) == (2, True)


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore")
def test_a_minari_dataset_is_read_without_its_final_observations(tmp_path, monkeypatch):
    minari = pytest.importorskip("minari")
    from minari.data_collector import EpisodeBuffer

    monkeypatch.setenv("MINARI_DATASETS_PATH", str(tmp_path))
    ends = {"rewards": [1.0, 1.0], "terminations": [False, True], "truncations": [False, False]}
    episodes = [
        EpisodeBuffer(
            observations=np.arange(n, n + 3)[:, None] * np.ones(4, np.float32),
            actions=np.array([0, 1]),
            infos={"action_mask": np.array([[1, 0], [1, 1], [0, 0]])},
            **ends,
        )
        for n in (0, 10)
    ]
    minari.create_dataset_from_buffers("cartpole/mine-v0", episodes, env=gymnasium.make("CartPole-v1"))
    spaces = Spaces(Box(-99, 99, (4,)), Discrete(2))
    found = Decisions("cartpole/mine-v0", spaces, 1, 0, 0).training
    assert (found["observation"][:, 0].tolist(), found["action"][:, 0].tolist()) == (
        [0, 1, 10, 11],
        [0, 1] * 2,
    )
    masked = Decisions(
        str(tmp_path / "cartpole/mine-v0"), Spaces(Box(-99, 99, (4,)), Discrete(2), (), True), 1, 0, 0
    )
    assert masked.training["action_mask"].tolist() == [[True, False], [True, True]] * 2
    assert clone(tmp_path, "cartpole/mine-v0", frames=256).frames == 256
    with pytest.raises(toolkit.InputError, match="minari download"):
        Decisions("cartpole/other-v0", spaces, 1, 0, 0)


def test_with_a_core_it_clones_a_policy_that_remembers(tmp_path):
    signs = np.random.default_rng(0).integers(2, size=400)
    shown = np.stack([2.0 * signs - 1, 0 * signs], 1).reshape(-1, 1)
    actions, ends = np.stack([0 * signs, signs - 1], 1).ravel(), np.arange(800) % 2 == 1
    np.savez(tmp_path / "data.npz", observations=shown, actions=actions, terminated=ends)
    np.savez(tmp_path / "endless.npz", observations=shown, actions=actions)
    settings = {
        "env": Recall,
        "core": "gru",
        "sequence": 3,
        "frames": 6000,
        "envs": 1,
        "steps": 300,
        "lr": 0.02,
    }
    result = bc.train(bc.Config(data=tmp_path / "data.npz", out=tmp_path / "run", **settings))
    assert (result.evaluation["return_mean"], rows(result.path)[-1]["validation_accuracy"]) == (1, 1)
    with pytest.raises(toolkit.InputError, match="needs to know where episodes end"):
        bc.train(bc.Config(data=tmp_path / "endless.npz", out=tmp_path / "other", **settings))


def test_ranks_take_between_them_the_rows_that_one_would(tmp_path):
    file, spaces = (
        random_decisions({"env": "CartPole-v1"}, str(tmp_path / "a.npz")),
        EnvSource("CartPole-v1").spaces,
    )

    def batches(size, ranks):
        (data := Decisions(file, spaces, size, 0, 1, ranks)).start(8)
        return [data.collect().batch for _ in range(6)]

    for whole, *shares in zip(
        batches(8, None), batches(4, Ranks(0, 2)), batches(4, Ranks(1, 2)), strict=True
    ):
        assert (whole == torch.cat(shares)).all()


def test_a_clone_lends_its_network_unless_told_not_to(tmp_path):
    data = random_decisions({"env": "CartPole-v1"}, tmp_path / "a.npz")
    for lends, activation in ((True, ("relu",)), (False, ("tanh",))):
        out = tmp_path / str(lends)
        bc.train(bc.Config(data=data, hidden=(3,), frames=8, envs=1, steps=8, lends_network=lends, out=out))
        started = ppo.Config(init_from=out, preset="none")
        assert (started.activation, started.hidden) == (activation, (3,))  # any run lends its widths

"""What a recipe tracks comes back as it was, or is refused at once."""

import collections
import signal

import numpy as np
import pytest
import torch
from tensordict import TensorDict
from torchrl.data import LazyTensorStorage, TensorDictReplayBuffer

from tests.helpers import contents, last_checkpoint, make_model, rows, small_config, summary
from tests.learn import parts
from tests.tiny_envs import Faulty
from toolkit import InputError, load_policy
from toolkit.collect import make_collector
from toolkit.learn import ReplayMemory, Update
from toolkit.run import Run


class Holder:
    def __init__(self, state=None):
        self.state = state

    def state_dict(self):
        return {"state": self.state}

    def load_state_dict(self, saved):
        self.state = saved["state"]


def tracked(out, work=lambda run, model: None, **others):
    with Run(small_config(out=out, resume=True)) as run:
        run.track(model=(model := run.make_model()), **others)
        work(run, model)
    return run.result


def test_numpy_scalars_and_infinite_bounds_come_back(tmp_path):
    point = collections.namedtuple("Point", "x y")(np.float64(1.5), np.bool_(True))
    tracked(tmp_path, x=Holder({np.str_("a"): point, np.int64(3): {1}, "least": torch.tensor(-np.inf)}))
    tracked(tmp_path, x=(holder := Holder()))
    assert holder.state == {"a": (1.5, True), 3: {1}, "least": -np.inf}


@pytest.mark.parametrize("state", [object(), np.array([None]), collections.deque()], ids=type)
def test_what_a_checkpoint_cannot_hold_is_refused_by_track(tmp_path, state):
    with pytest.raises(InputError, match=r"x\.state holds a"):
        tracked(tmp_path / "run", lambda *_: pytest.fail("it trained"), x=Holder(state))
    assert not (tmp_path / "run").exists()


def test_torchrls_replay_buffer_resumes_and_goes_on(tmp_path):
    for numbers in ([1, 2, 3], [4, 5]):
        replay = TensorDictReplayBuffer(storage=LazyTensorStorage(4))
        data = TensorDict(next={"x": torch.tensor(numbers)}, batch_size=[len(numbers)])
        tracked(tmp_path, lambda *_: replay.extend(data), replay=replay)  # noqa: B023
    assert replay[:]["next", "x"].tolist() == [5, 2, 3, 4]


def prefer_action_1(run, model):
    model.network.actor[-1].bias.data[1] = 9
    run.log(loss=0.25)


def test_a_run_with_no_batches_saves_what_it_tracks(tmp_path):
    assert tracked(tmp_path, prefer_action_1).status == "finished"
    assert load_policy(tmp_path).act([0, 0, 0, 0]) == 1
    assert rows(tmp_path)[-1]["loss"] == 0.25


@pytest.mark.parametrize(("error", "status"), [(KeyError, "failed"), (SystemExit, "interrupted")])
def test_a_run_with_no_batches_saves_when_it_fails_or_is_stopped(tmp_path, error, status):
    def work(run, model):
        prefer_action_1(run, model)
        if error is SystemExit:
            signal.raise_signal(signal.SIGTERM)
            run.log(loss=0.1)
        raise KeyError

    with pytest.raises(error):
        tracked(tmp_path, work)
    assert summary(tmp_path)["status"] == status
    assert last_checkpoint(tmp_path)["model_state_dict"]["network.actor.2.bias"][1] == 9


def test_networks_that_are_trained_but_not_saved_or_not_acting_are_named(tmp_path, capsys):
    critic = parts.value()
    update = Update(lambda batch: None, small_config(), optimizers=[torch.optim.Adam(critic.parameters())])
    with pytest.raises(InputError, match="learner trains 4 parameters that nothing tracked holds"):
        tracked(tmp_path, learner=update)
    tracked(tmp_path, learner=update, critic=critic)
    assert "no tracked Update trains the model that acts" in capsys.readouterr().err


class Unloadable(Holder):
    def load_state_dict(self, saved):
        raise KeyError("it has changed")


def raise_os_error(run, model):
    raise OSError


def test_a_resume_that_fails_before_it_trains_changes_nothing(tmp_path):
    tracked(tmp_path, x=Holder(1), y=Holder(2))
    before = contents(tmp_path)
    with pytest.raises(KeyError):
        tracked(tmp_path, x=Unloadable(), y=Holder())
    with pytest.raises(OSError, match=r"^$"):
        tracked(tmp_path, raise_os_error, x=Holder(), y=Holder())
    assert contents(tmp_path) == before


def test_a_part_that_the_checkpoint_lacks_is_named(tmp_path, capsys):
    tracked(tmp_path)
    tracked(tmp_path, replay=Holder())
    assert "the checkpoint has no replay" in capsys.readouterr().err


def test_training_before_the_first_batch_is_kept_when_the_env_then_fails(tmp_path):
    config = small_config(env=lambda: Faulty("raise", 0), out=tmp_path)

    def train():
        with Run(config) as run:
            run.track(model=(model := run.make_model()))
            prefer_action_1(run, model)
            next(run.batches(make_collector(run.env, model, config)))

    with pytest.raises(KeyError):
        train()
    assert load_policy(tmp_path).act([0]) == 1


def test_a_replay_memory_of_chosen_entries_resumes():
    model = make_model(small_config())[1]
    first, second = (ReplayMemory(model, 4, steps=1) for _ in range(2))
    first.extend(TensorDict(x=torch.arange(6).view(3, 2), batch_size=[3]))
    second.load_state_dict(first.state_dict())
    assert set(second.sample(50)["x"][:, 0].tolist()) == {0, 2, 4}

"""What a recipe tracks comes back as it was, or is refused at once."""

import collections
import signal

import numpy as np
import pytest
import torch
from tensordict import TensorDict
from torchrl.data import LazyTensorStorage, TensorDictReplayBuffer

from tests.helpers import last_checkpoint, rows, small_config, summary
from tests.learn import parts
from toolkit import InputError, load_policy
from toolkit.learn import Update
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
    optimizer = torch.optim.Adam(parts.value().parameters())
    tracked(tmp_path, learner=Update(lambda batch: None, small_config(), optimizers=[optimizer]))
    errors = capsys.readouterr().err
    assert "learner trains 4 parameters that nothing tracked holds" in errors
    assert "no tracked Update trains the model that acts" in errors

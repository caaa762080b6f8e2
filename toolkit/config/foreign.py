"""What Stable-Baselines3 and CleanRL call the settings. A wrong guess at one gets a pointer to ours."""

from collections.abc import Callable, Collection

_THEIRS = {
    "frames": "total_timesteps n_timesteps timesteps",
    "env": "env_id",
    "envs": "n_envs num_envs",
    "steps": "n_steps num_steps train_freq train_frequency",
    "lr": "learning_rate",
    "lr_schedule": "anneal_lr",
    "minibatch": "batch_size num_minibatches",
    "epochs": "n_epochs update_epochs",
    "clip": "clip_range clip_coef",
    "entropy": "ent_coef",
    "temperature": "ent_coef alpha",
    "value_weight": "vf_coef",
    "hidden": "policy_kwargs net_arch policy",
    "activation": "activation_fn",
    "log_std": "log_std_init",
    "optimizer_eps": "rms_prop_eps",
    "replay_size": "buffer_size",
    "replay_ratio": "gradient_steps",
    "warm_up": "learning_starts",
    "n_step": "n_steps",
    "hindsight": "replay_buffer_class",
    "noise": "action_noise exploration_noise",
    "noise_steps": "use_sde sde_sample_freq",
    "target_noise": "target_policy_noise policy_noise",
    "target_every": "target_update_interval target_network_frequency",
    "epsilon": "exploration_final_eps end_e",
    "epsilon_frames": "exploration_fraction",
    "quantiles": "n_quantiles",
    "drop": "top_quantiles_to_drop_per_net",
    "logger": "tensorboard_log track",
    "eval_every": "eval_freq",
    "eval_episodes": "n_eval_episodes",
    "save_every": "save_freq",
    "log_every": "log_interval",
}


def hint_for(name: str, known: Collection[str], spell: Callable[[str], str] = str) -> str:
    """A sentence, or nothing."""
    ours = [own for own, theirs in _THEIRS.items() if own in known and name.lower() in theirs.split()]
    return f" Here it is {spell(ours[-1])}." if ours else ""

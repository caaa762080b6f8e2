"""Keeping a score the task's own, where a wrapper or a transform scales the rewards that are trained on."""

TASK_REWARD = "toolkit_task_reward"
"""The key in `info` of a step's reward as it was before that."""

"""Target-driven visual navigation: the task, and the making of its scenes."""

from toolkit.envs.tasks.navigation.any_target import ManyRooms, Rooms
from toolkit.envs.tasks.navigation.env import Navigation
from toolkit.envs.tasks.navigation.picture_policy import PicturePolicy
from toolkit.envs.tasks.navigation.plans import scenes_from_plans
from toolkit.envs.tasks.navigation.rooms import generate_scenes
from toolkit.envs.tasks.navigation.views import scenes_from_views

__all__ = [
    "ManyRooms",
    "Navigation",
    "PicturePolicy",
    "Rooms",
    "generate_scenes",
    "scenes_from_plans",
    "scenes_from_views",
]

from gpu_ep import *  # noqa: F403

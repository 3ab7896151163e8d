"""Every public name of gpu_ep, under the module that holds them in onnxruntime."""

from .. import *  # noqa: F403

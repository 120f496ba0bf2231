"""Language models as pure JAX functions over pytrees.

>>> import zoo
>>> print(zoo.load("demo").generate("The whale", max_new_tokens=40).text)
"""

from zoo.convert.states import save_state
from zoo.decoding.drafted import DraftedResult
from zoo.decoding.looped.depths import forward_depths
from zoo.decoding.looped.result import LoopedResult
from zoo.decoding.result import Logprobs, Piece, Result, Score
from zoo.errors import ZooError
from zoo.loading import load, load_state, random
from zoo.model import Model
from zoo.models import State, stack_states
from zoo.models.alodlm import ALoDLMConfig
from zoo.models.glm import GLMConfig
from zoo.models.rwkv import RWKVConfig
from zoo.models.transformer import TransformerConfig
from zoo.placement.compiler import jit
from zoo.steering import find_directions, kl
from zoo.training import Training, train
from zoo.training.looping import as_alodlm

__all__ = [
    "ALoDLMConfig",
    "DraftedResult",
    "GLMConfig",
    "Logprobs",
    "LoopedResult",
    "Model",
    "Piece",
    "RWKVConfig",
    "Result",
    "Score",
    "State",
    "Training",
    "TransformerConfig",
    "ZooError",
    "as_alodlm",
    "find_directions",
    "forward_depths",
    "jit",
    "kl",
    "load",
    "load_state",
    "random",
    "save_state",
    "stack_states",
    "train",
]

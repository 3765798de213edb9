"""Models that run the same layers several times. They read their makers' weights, and act as any transformers model."""

from transformers import AutoModelForCausalLM

from flash.chat.looped_configs import HuginnConfig, OuroConfig
from flash.engine.model.looped.base import LoopedModel
from flash.engine.model.looped.huginn import RavenForCausalLM
from flash.engine.model.looped.ouro import OuroForCausalLM

__all__ = ["LoopedModel"]

AutoModelForCausalLM.register(OuroConfig, OuroForCausalLM)
AutoModelForCausalLM.register(HuginnConfig, RavenForCausalLM)

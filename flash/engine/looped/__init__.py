"""Models that run the same layers several times. They read their makers' weights, and act as any transformers model."""

from transformers import AutoModelForCausalLM

from flash.chat.looped import HuginnConfig, OuroConfig
from flash.engine.looped.base import LoopedModel
from flash.engine.looped.huginn import RavenForCausalLM
from flash.engine.looped.ouro import OuroForCausalLM

__all__ = ["LoopedModel"]

AutoModelForCausalLM.register(OuroConfig, OuroForCausalLM)
AutoModelForCausalLM.register(HuginnConfig, RavenForCausalLM)

"""Trees from the drafters that continue the target's hidden states one token at a time."""

from vllm.v1.worker.gpu.spec_decode.eagle.speculator import EagleSpeculator
from vllm.v1.worker.gpu.spec_decode.gemma4.speculator import Gemma4Speculator
from vllm.v1.worker.gpu.spec_decode.mtp.speculator import MTPSpeculator

from .speculator import ChainTreeSpeculator


class EagleTreeSpeculator(ChainTreeSpeculator, EagleSpeculator): ...


class MTPTreeSpeculator(ChainTreeSpeculator, MTPSpeculator): ...


class Gemma4TreeSpeculator(ChainTreeSpeculator, Gemma4Speculator): ...

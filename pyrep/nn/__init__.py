"""Modules over the fused ops."""

from pyrep.nn.context import AttentionMixture, ContextEncoder, Mixed
from pyrep.nn.ema import EMA
from pyrep.nn.ensemble import MLPEnsemble
from pyrep.nn.losses import BatchHingeLoss, CosineLoss, HingeLoss
from pyrep.nn.messages import AllPairsMessages
from pyrep.nn.prediction import MomentumPrediction, Prediction
from pyrep.nn.schedules import cosine_decay, linear_warmup, power_warmup
from pyrep.nn.sequential import FusedMLP
from pyrep.nn.swa import ema_multi_avg_fn

__all__ = [
    "EMA",
    "AllPairsMessages",
    "AttentionMixture",
    "BatchHingeLoss",
    "ContextEncoder",
    "CosineLoss",
    "FusedMLP",
    "HingeLoss",
    "MLPEnsemble",
    "Mixed",
    "MomentumPrediction",
    "Prediction",
    "cosine_decay",
    "ema_multi_avg_fn",
    "linear_warmup",
    "power_warmup",
]

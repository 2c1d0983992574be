"""The fused ops. `pyrep.ops.reference` has each of them in plain PyTorch."""

from pyrep.ops import reference
from pyrep.ops._reduction import Reduction
from pyrep.ops.batch_hinge_loss import batch_hinge_loss
from pyrep.ops.conv2d import conv2d
from pyrep.ops.cosine_loss import cosine_loss
from pyrep.ops.count_closer import count_closer
from pyrep.ops.edge_messages import Aggregate, edge_messages, edge_network, mlp
from pyrep.ops.ema_update import ema_update_
from pyrep.ops.frame_maps import frame_maps
from pyrep.ops.hinge_loss import hinge_loss
from pyrep.ops.layers import Layer
from pyrep.ops.rescale import rescale
from pyrep.ops.stack_frames import stack_frames

__all__ = [
    "Aggregate",
    "Layer",
    "Reduction",
    "batch_hinge_loss",
    "conv2d",
    "cosine_loss",
    "count_closer",
    "edge_messages",
    "edge_network",
    "ema_update_",
    "frame_maps",
    "hinge_loss",
    "mlp",
    "reference",
    "rescale",
    "stack_frames",
]

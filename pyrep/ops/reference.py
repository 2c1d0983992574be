"""Every op in plain PyTorch, under the same name and signature: the specification, and the tests' oracle."""

from pyrep.ops.batch_hinge_loss import reference as batch_hinge_loss
from pyrep.ops.conv2d import reference as conv2d
from pyrep.ops.cosine_loss import reference as cosine_loss
from pyrep.ops.count_closer import reference as count_closer
from pyrep.ops.edge_messages import edge_messages_reference as edge_messages
from pyrep.ops.edge_messages import edge_network_reference as edge_network
from pyrep.ops.edge_messages import mlp_reference as mlp
from pyrep.ops.ema_update import reference as ema_update_
from pyrep.ops.frame_maps import reference as frame_maps
from pyrep.ops.hinge_loss import reference as hinge_loss
from pyrep.ops.rescale import reference as rescale
from pyrep.ops.stack_frames import reference as stack_frames

__all__ = [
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
    "rescale",
    "stack_frames",
]

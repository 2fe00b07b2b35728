"""The kernel templates. Of those that accept a group, it gets the one with the least estimate."""

from clmlc.backends.opencl.templates.attention import RunningSoftmax
from clmlc.backends.opencl.templates.base import Config, Template
from clmlc.backends.opencl.templates.convolution import (
    Convolution,
    PointwiseConvolution,
    TransposedConvolution,
)
from clmlc.backends.opencl.templates.generic import Generic
from clmlc.backends.opencl.templates.matmul import MatrixProduct
from clmlc.backends.opencl.templates.matvec import MatrixVector
from clmlc.backends.opencl.templates.overwrite import InPlace
from clmlc.backends.opencl.templates.rows import Rows
from clmlc.backends.opencl.templates.sparse import Sparse
from clmlc.backends.opencl.templates.suppression import Suppression
from clmlc.backends.opencl.templates.windows import Depthwise, Pooling
from clmlc.backends.opencl.templates.winograd import Winograd

TEMPLATES: tuple[Template, ...] = (
    Sparse(),
    Depthwise(),
    PointwiseConvolution(),
    Winograd(),
    Convolution(),
    TransposedConvolution(),
    MatrixVector(),
    MatrixProduct(),
    RunningSoftmax(),
    Pooling(),
    Rows(),
    Suppression(),
    InPlace(),
    Generic(),
)
ESSENTIAL_TEMPLATES = ("generic", "suppression", "overwrite")
"""No other template computes what these do."""
UNPACKING = "unpacking"
"""Many templates do it. It is checked and disabled as one of them is."""

__all__ = ["ESSENTIAL_TEMPLATES", "TEMPLATES", "UNPACKING", "Config", "Template"]

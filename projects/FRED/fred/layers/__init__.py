"""Layers that are equivariant to the cyclic group C8, on ordinary tensors.

A feature map with F regular fields has 8 F channels: channel 8 f + g is field f at 45 g degrees,
counterclockwise on screen. Rotating the image by 90 degrees rotates the map and rolls every field
by two. "Rows" are the same features with one location per row: (R, 8 F).
"""

# ruff: noqa: F401
from .alignment import align_orientation
from .basis import ORIENTATIONS, get_steerable_basis
from .conv import FoldedConv, SteerableConv, fold_filters, replace_modules
from .deformable import EquivariantDeformConv, InvariantDeformConv
from .kernels import use_kernels
from .norm import FieldBatchNorm
from .sampling import Grid, sample_maps, sample_rows, to_rows
from .vector_field import OrdinaryVectors, VectorField

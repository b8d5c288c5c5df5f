"""Temporary storage between the two passes of a rechunk.

A block that was read is stored uncompressed: its piece of each block that will be written, one after the
other. So each value is written once and read once, in long runs. The blocks to be written form a few bands,
each with objects of its own, which are deleted as soon as the band is done.
"""

from __future__ import annotations

import math
from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from blazarr.codecs.base import DecodeError, bytes_of
from blazarr.codecs.chain import Chain, build_chain
from blazarr.codecs.registry import split_codecs
from blazarr.config import Settings
from blazarr.engine import pool, tuning
from blazarr.engine.copying import assign
from blazarr.engine.scratch import Scratch
from blazarr.errors import StorageError
from blazarr.format import ArrayMetadata
from blazarr.indexing import Edges
from blazarr.nodes.properties import unsharded_codecs
from blazarr.nodes.tiling import aligned_block, regions
from blazarr.storage.base import Missing
from blazarr.storage.path import StorePath
from blazarr.tools.boxes import Box

Values = NDArray[Any]

# A slab that must be gathered or scattered stays in a core's cache meanwhile.
_SLAB_BYTES = 512 << 10
# What is deleted early frees its space, and as a rule the system has not yet spent time writing it out.
_BANDS = 16


class StageDamaged(StorageError):
    """What was staged cannot be read back."""


def band_of(shape: Edges, write_block: Edges, objects: Edges, at: StorePath) -> Edges:
    """Holds whole tasks of the second pass. On a remote store, more bands would mean more requests."""
    count = 1 if at.store.remote else _BANDS
    return aligned_block(shape, tuple(map(math.lcm, write_block, objects)), math.prod(shape) // count)


class Stage(NamedTuple):
    at: StorePath
    source: ArrayMetadata
    write_block: Edges
    band: Edges

    def folder_of(self, box: Box) -> StorePath:
        """That of the band that holds the box."""
        return self.at / box.in_cells(self.band).name

    def put(self, box: Box, values: Values, settings: Settings) -> None:
        for part in box.pieces(self.band):
            self._put_part(part, values[part.inside(box).slices], settings)

    def _put_part(self, box: Box, values: Values, settings: Settings) -> None:
        store, key = self.at.store, self.folder_of(box).key(box.name)
        pieces = ((piece, values[piece.inside(box).slices]) for piece in box.pieces(self.write_block))
        if values.dtype.hasobject:  # their size is not known ahead, so each piece is an object
            for piece, part in pieces:
                store.put(f"{key}/{piece.name}", self._chain(piece).encode_values(part[None]), settings)
            return
        with store.begin(key, settings) as writer:
            for _, part in pieces:
                for slab, run in self._slabs(part):
                    if run is not slab:
                        assign(run, slab)
                    writer.append([bytes_of(run)])
            writer.commit()

    def get(self, box: Box, piece: Box, out: Values) -> None:
        """Read one piece of a block that was put."""
        box = box.clipped(piece.rounded(self.band))
        store, key = self.at.store, self.folder_of(box).key(box.name)
        try:
            if out.dtype.hasobject:
                with store.open(f"{key}/{piece.name}") as reader:
                    out[...] = self._chain(piece).decode_values([reader.read_all()], True)[0]
                return
            offset = box.elements_before(piece) * out.itemsize
            with store.open(key) as reader:
                for slab, run in self._slabs(out):
                    if reader.read_into(offset, bytes_of(run)) != run.nbytes:
                        raise Missing(key)
                    if run is not slab:
                        assign(slab, run)
                    offset += run.nbytes
        except (Missing, DecodeError):
            raise StageDamaged(
                f"the temporary file {store.url(key)} is lost or damaged; --resume stages the array again"
            ) from None

    def _slabs(self, values: Values) -> Iterator[tuple[Values, Values]]:
        """The values in C order, each slab with a contiguous array of its shape: itself, if it is one."""
        nbytes = tuning.REMOTE_SLAB_BYTES if self.at.store.remote else _SLAB_BYTES
        if values.flags.c_contiguous and not self.at.store.remote:
            yield values, values
            return
        edges = aligned_block(values.shape, (1,) * values.ndim, nbytes // values.itemsize)
        with Scratch() as scratch:
            room = scratch.take(max(nbytes, values.itemsize))
            for region in regions(values.shape, edges):
                pool.check()
                slab = values[region]
                yield slab, slab if slab.flags.c_contiguous else np.ndarray(slab.shape, slab.dtype, room)

    def _chain(self, piece: Box) -> Chain:
        serializer = split_codecs(unsharded_codecs(self.source))[1]
        return build_chain([serializer], piece.shape, self.source.dtype, self.source.fill, str(self.at))

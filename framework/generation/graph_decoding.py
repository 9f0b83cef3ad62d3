"""`DecodingGraphs`, which replays a `TreeDecoder`'s pass and its draw as one CUDA graph.

A graph has one `LayoutShape`, with room to spare, and serves every batch that this shape holds. Graphs last for one
`ContinuousBatch`, so the shapes, and with them the rounding, do not depend on what the process has sampled before.
"""

import itertools
import threading
from collections.abc import Callable, Sequence
from weakref import WeakKeyDictionary

import torch
from torch import Tensor

from framework.core import first_line, warn
from framework.core.runtime.device import is_out_of_memory, pinned
from framework.generation.branches import Branch, LayoutShape, decoding_layout, padded_rows
from framework.generation.capture import GraphPool, model_obstacle, pass_obstacle
from framework.generation.drawing import Sampling, choose, distribution, draw_with
from framework.generation.tree_decoder import TreeDecoder
from framework.models.forward.packed import PackedModel, PackingPlan
from framework.ops.attention_paged import PageLayout
from framework.ops.kernel_choice import TOLERANCES

# A capture costs about as much as four passes without a graph.
_FEWEST_PASSES = 16
# A new graph lets each sample's own pages double, and at least reach its share of `_CHEAP_PAGES`, within these bounds.
# Every pass reads the empty pages too, but for a small batch that costs less than another capture.
_CHEAP_PAGES = 512
_OWN_PAGES = 4, 16
# A batch gets a smaller graph once it has shrunk by this factor. Below some rows, the weights take all the time.
_SHRINKAGE = 4
_FREE_ROWS = 32
_HOST = torch.device("cpu")

_obstacles: WeakKeyDictionary[PackingPlan, str] = WeakKeyDictionary()


def graph_obstacle(packed: PackedModel) -> str | None:
    """Return why this model's pass has turned out not to be capturable, if it has."""
    return _obstacles.get(packed.plan)


class DecodingGraphs:
    """Draws runs of tokens from CUDA graphs, where it can.

    Args:
        decoder: The decoder whose running samples are continued.
        packed: Its language model.
        sampling: The distribution.
        is_sharded: Whether the model's passes involve other ranks.
    """

    def __init__(self, decoder: TreeDecoder, packed: PackedModel, sampling: Sampling, is_sharded: bool) -> None:
        self.packed = packed
        self.sampling = sampling
        # A capture in another thread would make the main one fail if that waits for the whole device.
        is_main = threading.current_thread() is threading.main_thread()
        is_possible = decoder.device.type == "cuda" and is_main and not is_sharded and graph_obstacle(packed) is None
        self._decoder = decoder if is_possible else None
        self._pool = GraphPool(decoder.device)
        self._graphs: list[_Graph] = []
        self._addresses: list[int] = []
        self._is_rehearsed = False

    def close(self) -> None:
        """Free the graphs, and make no more."""
        self._drop()
        self._decoder = None

    def draw(self, tokens: Tensor, noise: Sequence[Tensor | None]) -> list[tuple[Tensor, Tensor]]:
        """Return tokens and entropies for each entry of `noise`, or nothing if the decoder must step by itself.

        Args:
            tokens: The latest token of each running sample. No sample may be about to join.
            noise: What `draw_with` takes for each pass.
        """
        decoder = self._decoder
        if decoder is None or not noise:
            return []
        repays = max(branch.last - branch.length for branch in decoder.running) >= _FEWEST_PASSES
        if not (repays or self._graphs) or model_obstacle(decoder.model):
            return []
        needed = decoder.prepare_passes(len(noise))
        self._drop_if_moved(decoder)
        fitting = (graph for graph in self._graphs if graph.shape.holds(needed))
        graph = min(fitting, key=lambda graph: graph.shape.samples, default=None)
        if repays and (graph is None or graph.shape.samples > max(_FREE_ROWS, _SHRINKAGE * needed.samples)):
            graph = self._capture(decoder, needed, tokens, noise[0])
        if graph is None:
            return []
        graph.load(tokens, spare=needed.pages - 1)
        drawn = [graph.draw(one) for one in noise]
        for branch in decoder.running:
            branch.advance(len(noise))
        return drawn

    def _capture(
        self, decoder: TreeDecoder, needed: LayoutShape, tokens: Tensor, noise: Tensor | None
    ) -> "_Graph | None":
        """Return a new graph. Trying it writes only the keys and values that the coming pass writes again."""
        shape = _with_room(needed, decoder.running, decoder.pool.most_pages)
        decoder.pool.grow_to(shape.pages)
        self._drop_if_moved(decoder)
        try:
            graph = _Graph(decoder, self.sampling, shape, noise)
            graph.load(tokens, spare=needed.pages - 1)
            # A cast that autocast has cached belongs to no graph, and could be freed under it.
            with self.packed.runtime.autocast(cached=False):
                obstacle = None if self._is_rehearsed else pass_obstacle(graph.run)
                if obstacle is None:
                    graph.capture(self._pool, self.packed.runtime.dtype)
                    self._is_rehearsed = True
                    self._graphs.append(graph)
                    return graph
            _obstacles[self.packed.plan] = obstacle
        except Exception as error:  # Drivers and a model's code fail in any number of ways.
            if not (isinstance(error, RuntimeError) and is_out_of_memory(error)):
                _obstacles[self.packed.plan] = first_line(error)
                warn(f"sampling goes on more slowly without CUDA graphs, since one failed: {first_line(error)}")
        self.close()
        return None

    def _drop_if_moved(self, decoder: TreeDecoder) -> None:
        tensors = itertools.chain(decoder.model.parameters(), decoder.model.buffers(), *decoder.pool.layers)
        addresses = [decoder.pool.size, *(tensor.data_ptr() for tensor in tensors)]
        if addresses != self._addresses:
            self._drop()
            self._addresses = addresses

    def _drop(self) -> None:
        self._graphs = []
        self._pool.clear()


class _Graph:
    """The pass and the draw for one shape, with the tensors that they read. `noise` is that of any one draw."""

    _replay: Callable[[], None]

    def __init__(self, decoder: TreeDecoder, sampling: Sampling, shape: LayoutShape, noise: Tensor | None) -> None:
        self.decoder = decoder
        self.sampling = sampling
        self.shape = shape
        # torch's generator draws beside the graph, so that padding and trials take no numbers from it.
        self._chooses_beside = noise is None and sampling.temperature != 0
        self._layout = decoding_layout(decoder.running, shape, decoder.device)
        self._tokens = torch.zeros(shape.samples, dtype=torch.int64, device=decoder.device)
        self._positions = torch.zeros_like(self._tokens)
        self._last_positions = torch.zeros_like(self._tokens)
        self._shifts = None if decoder.packed.vision is None else torch.zeros_like(self._tokens)
        self._noise = None if noise is None else noise.new_zeros(shape.samples, *noise.shape[1:])
        self._outputs: Sequence[Tensor] = ()
        self._routes: Tensor | None = None

    def load(self, tokens: Tensor, spare: int) -> None:
        """Fill the inputs for the running samples, whose latest tokens are these. Padding writes to page `spare`."""
        branches = self.decoder.running
        layout = decoding_layout(branches, self.shape, _HOST, spare)
        pairs = [
            (self._positions, padded_rows([branch.length for branch in branches], self.shape.samples)),
            (self._last_positions, padded_rows([branch.last for branch in branches], self.shape.samples)),
            *zip(_tensors_of(self._layout), _tensors_of(layout), strict=True),
        ]
        if self._shifts is not None:
            pairs.append((self._shifts, padded_rows([branch.stem.shift for branch in branches], self.shape.samples)))
        for target, values in pairs:
            target.copy_(pinned(values, target.device), non_blocking=True)
        self._tokens[: len(tokens)] = tokens

    def run(self) -> tuple[Tensor, ...]:
        """Return the logits and what `_finish` makes of them. Running it again gives the same."""
        logits = self.decoder.decode(self._tokens, self._positions, self._layout, self._shifts)
        return logits, *self._finish(logits)

    def capture(self, pool: GraphPool, dtype: torch.dtype) -> None:
        """Record `run`, and raise unless a replay gives what it gives, to the rounding of `dtype`."""
        self._replay, (logits, *self._outputs), (expected, *_) = pool.capture(self.run)
        self._routes = self.decoder.routes.latest  # Each replay writes to this too.
        self._replay()
        is_right = (logits.float() - expected).norm() <= TOLERANCES[dtype] * expected.float().norm()
        for actual, wanted in zip(self._outputs, self._finish(logits), strict=True):
            is_right &= (actual - wanted).abs().max() <= TOLERANCES[torch.float32]
        if not is_right:  # The host waits once for all of these, and a NaN fails them.
            raise RuntimeError("its first replay differs from the same pass without a graph")

    def draw(self, noise: Tensor | None) -> tuple[Tensor, Tensor]:
        """Return each running sample's next token and its entropy, and move on to that token."""
        count = len(self.decoder.running)
        if self._noise is not None and noise is not None:
            self._noise[:count] = noise
        self._replay()
        self.decoder.routes.keep(None if self._routes is None else self._routes[:count])
        drawn, entropies = (output[:count] for output in self._outputs)
        tokens = choose(drawn, None) if self._chooses_beside else drawn.clone()
        self._tokens[:count] = tokens
        torch.minimum(self._positions + 1, self._last_positions, out=self._positions)
        return tokens, entropies.clone()

    def _finish(self, logits: Tensor) -> tuple[Tensor, Tensor]:
        if self._chooses_beside:
            return distribution(logits, self.sampling)
        return draw_with(logits, self.sampling, self._noise)


def _tensors_of(layout: PageLayout) -> list[Tensor]:
    of_visits = [tensor for visits in layout.visits for tensor in (visits.positions, visits.samples, visits.ends)]
    return [*of_visits, layout.seats, layout.own_pages, layout.own_starts]


def _with_room(needed: LayoutShape, branches: Sequence[Branch], most_pages: int) -> LayoutShape:
    """Return a shape that holds the samples for a good while, and others like them that take their place."""
    share = min(max(_CHEAP_PAGES // len(branches), _OWN_PAGES[0]), _OWN_PAGES[1])
    added = [max(0, min(one.most_pages, max(share, 2 * len(one.pages))) - len(one.pages)) for one in branches]
    pages = max(needed.pages, min(most_pages, _rounded_up(needed.pages + sum(added), 4)))
    return LayoutShape(
        samples=_rounded_up(needed.samples, 1),
        width=_rounded_up(needed.width, 1),
        shared_pages=min(pages, _rounded_up(needed.shared_pages, 1)),
        first_own=0,  # The stems' pages end elsewhere whenever one joins or leaves.
        pages=pages,
        visits=_rounded_up(needed.visits + max(added), 2),
    )


def _rounded_up(size: int, steps: int) -> int:
    """Round up to one of `steps` evenly spaced sizes from one power of two to the next."""
    step = max(1, (1 << size.bit_length() - 1) // steps)
    return -(-size // step) * step

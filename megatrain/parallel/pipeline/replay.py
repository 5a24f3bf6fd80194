"""A route that is kept from one step to the next, so that its micro-batches need no trace.

Each chunk checks its calls against the route as they come. One that meets another path gives up
its micro-batch, and all ranks hear of that with the step's figures, before any weight has moved.
The step then runs again in the general way.
"""

from collections.abc import Hashable
from dataclasses import dataclass, field

from megatrain.parallel.pipeline.route import Route


@dataclass
class Program:
    """`calls` has each kind of call that this stage's chunks have made on the route."""

    route: Route
    calls: set[Hashable] = field(default_factory=set)


class Programs:
    """The latest route of training, or of evaluation. A replica's stages all trace the same."""

    def __init__(self) -> None:
        self._latest: Program | None = None
        self._routes_in_step = 0

    @property
    def steady(self) -> Program | None:
        """The route, if it can be replayed and all of the last traced step took it."""
        latest = self._latest
        return latest if latest and self._routes_in_step == 1 and latest.route.can_replay else None

    def start_traced_step(self) -> None:
        self._routes_in_step = 0

    def of(self, route: Route) -> Program:
        if self._latest is None or self._latest.route.path != route.path:
            self._latest = Program(route)
            self._routes_in_step += 1
        self._routes_in_step = max(self._routes_in_step, 1)
        return self._latest

"""From a profile: the kernels that take longest, and the share of time in which none runs."""

import json
from collections import Counter
from collections.abc import Callable, Iterable

from torch.profiler import ProfilerActivity, profile

from gpu_check.check import Figures, Site
from gpu_check.machine import seconds_of

_STEPS = 2  # The gap between steps counts too.


def profiled(site: Site, step: Callable[[], object]) -> Figures:
    # Recording the host's operations too would slow it, and leave the GPU idler than it is.
    activity = ProfilerActivity.CUDA if site.on_gpu else ProfilerActivity.CPU
    kinds = ("kernel", "gpu_memcpy", "gpu_memset") if site.on_gpu else ("cpu_op",)
    with profile(activities=[activity]) as recording:
        seconds_of(site, lambda: [step() for _ in range(_STEPS)])
    path = site.folder / "trace.json"
    recording.export_chrome_trace(str(path))
    trace = json.loads(path.read_text(errors="replace"), strict=False)
    events = [event for event in trace["traceEvents"] if event.get("cat") in kinds]
    if not events:
        raise RuntimeError("the profiler saw no kernel")
    micros, calls = Counter[str](), Counter[str]()
    for event in events:
        micros[event["name"]] += event["dur"]
        calls[event["name"]] += 1
    longest = [
        {"name": name, "ms": total / _STEPS / 1000, "calls": calls[name] / _STEPS}
        for name, total in micros.most_common(10)
    ]
    spans = [(event["ts"], event["ts"] + event["dur"]) for event in events]
    return {"idle": idle_share(spans), "kernels": longest}


def idle_share(spans: Iterable[tuple[float, float]]) -> float:
    """Of the time from the first start to the last end, the share that no span covers."""
    ordered = sorted(spans)
    idle, reached = 0.0, ordered[0][0]
    for start, end in ordered:
        idle += max(0.0, start - reached)
        reached = max(reached, end)
    return idle / (reached - ordered[0][0])

"""Compiling without the minutes that the C++ compiler would take, with a record of every graph."""

from collections import defaultdict
from dataclasses import dataclass, field

import torch
from torch._dynamo.backends.debugging import aot_eager

COMPILE = torch.compile


@dataclass
class Graph:
    function: str
    calls: int = 0
    addresses: dict = field(default_factory=lambda: defaultdict(set))  # of each tensor that has gone in, by its name
    numbers: set = field(default_factory=set)  # the names of the inputs that are no tensors


def trace_only(patch, fault=lambda function, module: None, fullgraph=True):
    """Have torch trace and differentiate as usual. ``fault`` may change each traced module. Returns the graphs."""
    graphs = []

    def compile_(function, dynamic, **_):
        def backend(module, examples):
            graphs.append(graph := Graph(function.__name__))
            names = [node.name for node in module.graph.find_nodes(op="placeholder")]
            fault(function.__name__, module)
            module.recompile()
            compiled = aot_eager(module, examples)

            def run(*inputs):
                graph.calls += 1
                for name, value in zip(names, inputs, strict=True):
                    if isinstance(value, torch.Tensor):
                        graph.addresses[name].add(value.data_ptr())
                    else:
                        graph.numbers.add(name)
                return compiled(*inputs)

            return run

        return COMPILE(function, backend=backend, dynamic=dynamic, fullgraph=fullgraph)

    patch(torch, "compile", compile_)
    return graphs


def step_line(run):
    return [line for line in (run.path / "log.txt").read_text().splitlines() if line.startswith("Step:")][-1]

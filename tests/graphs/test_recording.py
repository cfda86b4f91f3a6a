"""The recorded graph is as unforgiving as a card's, or the tests that rely on it would prove nothing."""

import pytest
import torch

from tests.graphs.recording import Graph, HostReadError, as_kernel


def test_a_replay_sees_new_contents_but_no_new_python_value_or_tensor():
    inputs = {"tensor": torch.ones(2), "scale": 3}
    buffer = inputs["tensor"]
    graph = Graph(lambda: inputs["tensor"] * inputs["scale"])
    buffer.fill_(2)
    inputs.update(tensor=torch.zeros(2), scale=100)
    assert graph.replay() is graph.output and graph.output.tolist() == [6, 6]


@pytest.mark.parametrize("read", [torch.Tensor.item, torch.Tensor.tolist, torch.Tensor.nonzero, bool])
def test_the_host_cannot_read_during_capture_but_a_kernel_can(read):
    value, seen = torch.ones(1), []
    with pytest.raises(HostReadError):
        Graph(lambda: read(value))
    Graph(lambda: as_kernel(lambda tensor: seen.append(read(tensor)))(value)).replay()
    assert len(seen) == 2

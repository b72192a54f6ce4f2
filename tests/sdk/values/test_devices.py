"""Tensors from a GPU, on a machine that has none. The tests in tests/gpu do the same with real ones."""

import io
import pickle
from types import SimpleNamespace

import pytest

from rayflow.model.protocol.work import Order, Rank
from rayflow.sdk import runtime
from rayflow.sdk.values import pickles
from rayflow.sdk.values.pickles import COUNT, Pickled, unpickle
from tests.extras import needs

pytestmark = [needs("torch"), pytest.mark.slow]


@pytest.fixture
def torch():
    import torch

    return torch


def trained(torch):
    model = torch.nn.Linear(2, 1)
    model.register_buffer("unused", torch.zeros(0, 4))
    optimizer = torch.optim.Adam(model.parameters())
    model(torch.ones(2)).sum().backward()
    optimizer.step()
    return model, optimizer


def labelled(torch, dtype=None):
    tensor = torch.ones(2, dtype=dtype)
    tensor.unit = "m"
    return tensor


VALUES = {
    "dense": lambda torch: torch.arange(6.0).reshape(2, 3).T,
    "empty": lambda torch: torch.zeros(0, 4),
    "uint16": lambda torch: labelled(torch, torch.uint16),
    "sparse": lambda torch: torch.eye(3).to_sparse(),
    "labelled": labelled,
    "trained": trained,
}


def contents(value):
    return [value[0].state_dict(), value[1].state_dict()["state"]] if type(value) is tuple else value


class Called:
    """Pickles as a call."""

    def __init__(self, function, *arguments):
        self.call = function, arguments

    def __reduce__(self):
        return self.call


def written_on_a_gpu(torch, value, *, is_old=False):
    """An old pickle is one that PyTorch's own functions have to load."""
    reducer = pickles._Pickler.reducer_override

    def reduce_as_on_a_gpu(pickler, part):
        reduced = reducer(pickler, part)
        if reduced is not NotImplemented and reduced[0] is pickles._tensor:
            return reduced[0], tuple("cuda" if type(one) is str else one for one in reduced[1])
        return reduced

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(torch.serialization, "location_tag", lambda storage: "cuda:3")
        patch.setattr(pickles._Pickler, "reducer_override", reduce_as_on_a_gpu)
        if is_old:
            stream = pickle.dumps(value, 5)
            return COUNT.pack(1) + COUNT.pack(len(stream)) + stream
        return b"".join(Pickled(value).chunks())


def read(written):
    return unpickle(io.BytesIO(written), None)


@pytest.mark.parametrize("name, is_old", [*((name, False) for name in VALUES), ("empty", True), ("trained", True)])
def test_a_reader_with_no_gpu_gets_it_on_the_cpu(torch, monkeypatch, name, is_old):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    value = VALUES[name](torch)
    written = written_on_a_gpu(torch, value, is_old=is_old)
    assert b"cuda" in written
    torch.testing.assert_close(contents(back := read(written)), contents(value), rtol=0, atol=0)
    if name == "trained":
        assert back[0].weight in back[1].state


def test_a_tensor_that_only_wraps_others_moves_with_them(torch, monkeypatch):
    from torch.testing._internal.two_tensor import TwoTensor

    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    form = TwoTensor, torch.float32, (2,), (1,), 0, torch.strided, torch.device("cuda", 3), False
    back = read(written_on_a_gpu(torch, Called(torch._utils._rebuild_wrapper_subclass, *form)))
    assert (type(back), back.device.type) == (TwoTensor, "cpu")


@pytest.mark.parametrize("name", VALUES)
@pytest.mark.parametrize(
    "local_rank, chosen, expected", [(None, None, 0), (None, 1, 1), (1, None, 1), (1, 0, 1), (1, 3, 3)]
)
def test_it_goes_to_the_gpu_that_the_task_chose_or_else_to_the_ranks(
    torch, monkeypatch, name, local_rank, chosen, expected
):
    written, used = written_on_a_gpu(torch, VALUES[name](torch)), set()

    def move(data, device=None):
        used.add((chosen or 0) if device is None else device)
        return data

    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    monkeypatch.setattr(torch.cuda, "is_initialized", lambda: chosen is not None)
    monkeypatch.setattr(torch.cuda, "current_device", lambda: chosen)
    for kind in (torch.Tensor, torch.UntypedStorage):
        monkeypatch.setattr(kind, "cuda", move)
    rank = None if local_rank is None else Rank(1, 5, {"LOCAL_RANK": str(local_rank)})
    attempt = SimpleNamespace(runtime=runtime.current_runtime(), order=Order(1, -1, 1, 0, rank=rank))
    monkeypatch.setattr(runtime, "running", [attempt])
    read(written)
    assert used == {expected}

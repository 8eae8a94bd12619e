"""DDP, FSDP2 and DTensor sequence parallelism, on two real ranks over gloo on loopback."""

import pytest
from harness import DEVICE, python

RANKS = """
import copy, sys
import torch, torch.distributed as dist
from torch import nn
from torch._dynamo.utils import counters
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import DTensor
from torch.distributed.tensor.parallel import SequenceParallel, parallelize_module
from inductor_xpu_norm import offline_backend


class Model(nn.Sequential):
    def forward(self, x):  # under DDP, Dynamo only compiles a forward of the user's own
        return self[1](self[0](x))


def whole(tensor):
    return tensor.full_tensor() if isinstance(tensor, DTensor) else tensor


def train(engine, rank, mesh):
    torch.manual_seed(0)
    is_sequence = engine.startswith("sequence")
    layers = [nn.LayerNorm(32), nn.RMSNorm(32)] if is_sequence else [nn.Linear(32, 32), nn.LayerNorm(32)]
    model = Model(*layers)
    model[0].requires_grad_(engine != "sequence_frozen")
    twin, x, incoming = copy.deepcopy(model), torch.randn(4, 10, 32), torch.randn(4, 10, 32)
    backend, dim = offline_backend("max-1550"), int(is_sequence)
    torch._dynamo.reset()
    counters.clear()
    if engine == "ddp":
        compiled = torch.compile(nn.parallel.DistributedDataParallel(model), backend=backend)
    elif engine == "fsdp2":
        model.compile(backend=backend)
        compiled = fully_shard(model, mesh=mesh)
    else:
        frozen = [not each.requires_grad for each in model.parameters()]
        parallelize_module(model, mesh, {"0": SequenceParallel(), "1": SequenceParallel(use_local_output=True)})
        for each, is_frozen in zip(model.parameters(), frozen):
            each.requires_grad_(not is_frozen)
        compiled = torch.compile(model, backend=backend)
    y = compiled(x.chunk(2, dim)[rank].contiguous().requires_grad_())
    y.backward(incoming.chunk(2, dim)[rank].contiguous() * (1 if is_sequence else 2))  # data parallelism averages
    want = twin(x)
    want.backward(incoming)
    torch.testing.assert_close(y, want.chunk(2, dim)[rank], rtol=1e-4, atol=1e-4)
    for ours, eager in zip(model.parameters(), twin.parameters()):
        torch.testing.assert_close(whole(ours.grad), eager.grad, rtol=1e-4, atol=1e-4)
    assert counters["inductor_xpu_norm"]["templated"] >= 2, engine
    assert not any("c10d_functional" in source for source in backend.sources), "no added communication"


def main(rank):
    dist.init_process_group("gloo", init_method="file://" + sys.argv[1], rank=rank, world_size=2)
    mesh = init_device_mesh("cpu", (2,))
    for engine in ("ddp", "fsdp2", "sequence", "sequence_frozen"):
        train(engine, rank, mesh)
    dist.destroy_process_group()


if __name__ == "__main__":
    torch.multiprocessing.spawn(main, nprocs=2)
"""


@pytest.mark.skipif(DEVICE != "cpu", reason="the ranks run offline, on CPU tensors")
def test_two_ranks(tmp_path):
    python(RANKS, tmp_path / "store", cwd=tmp_path, GLOO_SOCKET_IFNAME="lo")

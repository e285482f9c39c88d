"""An MLA decode loop over a growing paged cache. On a GPU, one CUDA graph serves every step."""

import torch

from jitattn import mla

REQUESTS, HEADS, PAGE, PAGES, STEPS = 3, 16, 64, 16, 40
device = "cuda" if torch.cuda.is_available() else "cpu"
torch.manual_seed(0)

# The graph reads these tensors, so each step updates them in place.
q = torch.zeros(REQUESTS, 1, HEADS, 576, dtype=torch.bfloat16, device=device)
cache = torch.full((PAGES, PAGE, 1, 576), torch.nan, dtype=torch.bfloat16, device=device)
table = torch.full((REQUESTS, PAGES), -1, dtype=torch.int32, device=device)
lengths = torch.zeros(REQUESTS, dtype=torch.int32, device=device)

free_pages = list(range(PAGES))
owned: list[list[int]] = [[] for _ in range(REQUESTS)]
counts = [0] * REQUESTS


def append(request: int) -> None:
    """Cache one more token, on a new page if the last one is full."""
    page, slot = divmod(counts[request], PAGE)
    if slot == 0:
        owned[request].append(free_pages.pop())
        table[request, page] = owned[request][page]
    cache[owned[request][page], slot].normal_()
    counts[request] += 1


def attend() -> torch.Tensor:
    return mla.flash_mla_with_kvcache(q, cache, table, lengths, 512, *mla.get_mla_metadata(), causal=True)[0]


for request, prompt in enumerate((5, 60, 150)):
    for _ in range(prompt):
        append(request)

out = attend()  # loads the kernel, or compiles it, before the capture
graph = torch.cuda.CUDAGraph() if device == "cuda" else None
if graph:
    with torch.cuda.graph(graph):
        out = attend()

for _ in range(STEPS):
    for request in range(REQUESTS):
        append(request)
    lengths.copy_(torch.tensor(counts))
    q.normal_()
    if graph:
        graph.replay()
    else:
        out = attend()

keys = cache[owned[-1]].flatten(0, 2)[: counts[-1]].float()
expected = (q[-1, 0].float() @ keys.T * 576**-0.5).softmax(-1) @ keys[:, :512]
error = (out[-1, 0] - expected).norm() / expected.norm()
print(f"lengths {counts}, relative error of the last step {error:.4f}")

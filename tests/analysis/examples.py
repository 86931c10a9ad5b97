"""The smallest program for each rule and hazard. `a` to `d` are on the device, and the arrow marks the line."""

EXAMPLES = {
    "not-lazy": """
        a = b * 2
        htcore.mark_step()  # <-
        dist.all_reduce(a)
    """,
    "direct-group": """
        a = b * 2
        htcore.mark_step()  # <-
        dist.all_reduce(a)
    """,
    "nothing-pending": """
        dist.all_reduce(a)
        htcore.mark_step()  # <-
    """,
    "clean-operand": """
        a = b @ weight
        htcore.mark_step()  # <-
        dist.all_reduce(a)
    """,
    "same-break": """
        first = dist.all_reduce(a, async_op=True)
        htcore.mark_step()  # <-
        dist.broadcast(a, 0)
    """,
    "ordered-reader": """
        a = b * 2
        c = a + 1
        htcore.mark_step()  # <-
        work = dist.all_reduce(a, async_op=True)
        d = a + 1
    """,
    "view-operand": """
        a = (b @ weight).view(SHAPE)
        htcore.mark_step()  # <-
        dist.all_reduce(a)
    """,
    "permuted-operand": """
        a = F.conv2d(b, kernel).relu()
        htcore.mark_step()  # <-
        dist.all_reduce(a)
    """,
    "other-reader": """
        a = b * 2
        c = a + 1
        htcore.mark_step()  # <-
        dist.all_reduce(a)
    """,
    "in-place-producer": """
        a = b * 2
        a.masked_fill_(mask, 0)
        htcore.mark_step()  # <-
        dist.all_reduce(a)
    """,
    "identity-producer": """
        a = b.clone()
        htcore.mark_step()  # <-
        dist.all_reduce(a)
    """,
    "custom-producer": """
        chosen, share = torch.zeros(8, 1, dtype=torch.long, device="hpu"), torch.ones(8, 1, device="hpu")
        out = torch.ops.hpu.mixture_of_experts(b.view(8, 2), chosen, share, *[[weight]] * 3, True, "relu", 0, 0)
        htcore.mark_step()  # <-
        dist.all_reduce(out)
    """,
    "converted-operand": """
        half = b.half()
        htcore.mark_step()  # <-
        dist.all_reduce(half)
    """,
    "unseen-operand": """
        total = b.sum()
        with hpu_tp.analyze() as analysis:
            htcore.mark_step()  # <-
            dist.all_reduce(total)
    """,
    "not-a-guard": """
        a = b * 2
        htcore.mark_step()  # <-
        c = a + 1
    """,
    "flushes-collective": """
        work = dist.all_reduce(a, async_op=True)
        htcore.mark_step()  # <-
        dist.barrier()
    """,
    "stage-submission": """
        a.nonzero()
        a = b * 2
        htcore.mark_step()  # <-
        dist.all_reduce(a)
    """,
    "too-large": """
        large = torch.ones(2**24 + 1, device="hpu").add_(1)
        htcore.mark_step()  # <-
        dist.all_reduce(large)
    """,
    "used-before-wait": """
        a = F.conv2d(b, kernel)
        htcore.mark_step()  # <-
        work = dist.all_reduce(a, async_op=True)
        c = a + 1
    """,
    "exposes-hazard": """
        a = b * 2
        c = F.conv2d(d, kernel)
        htcore.mark_step()  # <-
        work = dist.all_reduce(a, async_op=True)
        dist.all_reduce(c)
    """,
    "hides-race": """
        out = torch.empty(4, 2, 2, 2, device="hpu")
        dist.all_gather_into_tensor(out, a)
        a.add_(1)
        c = b * 2
        htcore.mark_step()  # <-
        dist.all_reduce(c)
    """,
    "unexamined-collective": """
        a = b * 2
        htcore.mark_step()  # <-
        dist.reduce(a, 0)
    """,
    "racing-reader": """
        a = b * 2
        c = a + 1
        dist.all_reduce(a)  # <-
    """,
    "scrambled-operand": """
        a = F.conv2d(b, kernel)
        dist.all_reduce(a)  # <-
    """,
    "dropped-collective": """
        out = torch.empty(4, 2, 2, 2, device="hpu")
        dist.all_gather_into_tensor(out, a, async_op=True)  # <-
        if rank:
            del out
        htcore.mark_step()
    """,
    "unflushed-collective": """
        work = dist.all_reduce(a, async_op=True)  # <-
        if rank:
            a.cpu()
        dist.barrier()
    """,
    "missing-wait": """
        work = dist.all_reduce(a, async_op=True)
        b = a + 1  # <-
    """,
    "stale-read": """
        row = a[0]
        work = dist.all_reduce(a, async_op=True)
        b = torch.stack([row, row])  # <-
        work.wait()
    """,
    "write-before-wait": """
        work = dist.all_reduce(a, async_op=True)
        a.copy_(b)  # <-
        work.wait()
    """,
    "input-overwritten": """
        out = torch.empty(4, 2, 2, 2, device="hpu")
        dist.all_gather_into_tensor(out, a)
        a.add_(1)  # <-
        htcore.mark_step()
    """,
    "ranks-disagree": """
        dist.all_reduce(torch.ones(2 + rank, device="hpu"))  # <-
    """,
    "host-read-in-capture": """
        with torch.hpu.graph(torch.hpu.HPUGraph()):
            largest = a.max().item()  # <-
    """,
    "integer-sum": """
        dist.all_reduce(a.int())  # <-
    """,
    "reduced-twice": """
        dist.all_reduce(a)
        dist.all_reduce(a)  # <-
    """,
    "graph-output-overwritten": """
        double = wrap(lambda x: x * 2)
        first = double(a.clone())  # <-
        double(b)
        c = first + 1
    """,
    "graph-input-overwritten": """
        double = wrap(lambda x: x * 2)
        double(a)  # <-
        double(b)
        c = a + 1
    """,
    "graph-update-lost": """
        def bump(x):
            return x.add_(1) * 1  # <-
        bump = wrap(bump)
        bump(a.clone())
        bump(b)
        c = b + 1
    """,
    "graph-input-replaced": """
        shift = wrap(lambda x: x + d)
        shift(a.clone())
        d = d * 2  # <-
        shift(b)
    """,
    "graph-host-value": """
        scale = 2
        scaled = wrap(lambda x: x * scale)  # <-
        scaled(a.clone())
        scale = 3
        scaled(b)
    """,
    "graph-key-too-loose": """
        double = wrap(lambda x: x * 2)
        double(a.int())
        double(b)  # <-
    """,
    "graph-value-freed": """
        def remember(x):
            global c
            c = x * 2  # <-
            return c + 1
        wrap(remember, disable_tensor_cache=True)(a)
        d = c + 1
    """,
    "graph-not-run": """
        double = wrap(lambda x: x * 2)
        double(a.clone())
        c = double(b, warmup_mode=True)  # <-
        d = c + 1
    """,
    "capture-cut-short": """
        old = torch.hpu.HPUGraph()
        with torch.hpu.graph(torch.hpu.HPUGraph()):
            old.reset()  # <-
            c = a + 1
    """,
}

"""The bridge's own operators in `torch.ops.hpu`, as plain definitions. Each is one node, as on a Gaudi."""

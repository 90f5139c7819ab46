"""Flash-attention kernels for _ops/rel_attention/reference.py. Read `scores.py`, `fwd.py`, then `bwd.py`.

`BLOCK_M` and `off_m` refer to queries, `BLOCK_N` and `off_n` to keys. `p` is the softmax of the scores, and
`dp`, `ds` and `dout` are the gradients of `p`, the scores and the output. `qr` is the matmul of the
queries with a tile of the table `r`, before the relative shift.
"""

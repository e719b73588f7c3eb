# The paper's LSUN, at 256 px.
micro_batch: 16

# The ADA paper's configuration for 256 px.
micro_batch: 8

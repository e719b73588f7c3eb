"""A residual codebook of keyframe poses."""

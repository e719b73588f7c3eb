"""StyleNeRF (Gu et al., 2022): a radiance field and an up-sampler, from ordinary pictures."""

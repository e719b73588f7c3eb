"""Motion from speech, after audio2photoreal (Ng et al., 2024)."""

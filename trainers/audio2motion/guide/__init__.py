"""A transformer that proposes keyframes for speech, as codes of the codebook."""

# The paper's animals, at 512 px. The model is that of ffhq.
extends: ffhq

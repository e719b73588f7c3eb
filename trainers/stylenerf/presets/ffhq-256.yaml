# The paper's faces, at 256 px.
extends: ffhq
data: {resolution: 256}
discriminator: {channel_base: 16384}

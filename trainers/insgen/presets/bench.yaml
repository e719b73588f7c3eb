# The benchmark: StyleGAN2's, with queues of 256.
contrast: {real_queue: 256, fake_queue: 256}

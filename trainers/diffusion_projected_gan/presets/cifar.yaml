# Published: CIFAR-10.
strength: {target: 0.45}

# A small model that learns the bundled clothes in minutes on two CPU cores.
steps: 2000
contrast: {momentum: 0.99}

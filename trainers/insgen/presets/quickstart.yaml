# A small model that learns the bundled clothes in minutes on two CPU cores.
steps: 1800
contrast: {momentum: 0.99}

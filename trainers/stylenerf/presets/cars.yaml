# The paper's cars, seen from all round, at 256 px.
extends: ffhq-256
generator: {upsampling: pixelshuffle}
camera: {distribution: uniform, yaw: [-3.141592653589793, 3.141592653589793], fov: 16, depth: [0.8, 1.2]}
rendering: {samples: 16}
nerf_path: {grid: 0}

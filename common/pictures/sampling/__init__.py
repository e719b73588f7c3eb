"""From a trained generator to pictures, grids and animations."""

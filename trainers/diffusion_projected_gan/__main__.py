from trainers import train

train("diffusion_projected_gan")

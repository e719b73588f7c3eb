from trainers import train

train("diffusion_gan")

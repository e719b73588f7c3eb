from trainers import train

train("diffusion_insgen")

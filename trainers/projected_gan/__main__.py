from trainers import train

train("projected_gan")

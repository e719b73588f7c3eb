from trainers import train

train("stylegan2")

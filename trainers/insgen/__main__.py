from trainers import train

train("insgen")

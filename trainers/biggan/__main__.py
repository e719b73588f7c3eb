from trainers import train

train("biggan")

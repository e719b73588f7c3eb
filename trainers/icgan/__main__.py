from trainers import train

train("icgan")

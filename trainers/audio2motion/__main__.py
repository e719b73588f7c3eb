from trainers import train

train("audio2motion")

from trainers import train

train("stylenerf")

from trainers import train

train("icgan_stylegan2")

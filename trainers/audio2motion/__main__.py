from common.training.command import main
from trainers import TRAINERS

main(TRAINERS["audio2motion"])

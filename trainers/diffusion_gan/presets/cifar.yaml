# The paper's CIFAR-10. Add --set conditional=true to use its classes.
micro_batch: 16

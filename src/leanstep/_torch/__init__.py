"""What leanstep needs of torch itself: tensors, devices, host memory and modes."""

# For a torchvision ResNet: gpu-emulator predict --model resnet50 --schedule examples/schedule.yaml
version: 1
patterns:
  faster:
    time_scale: factor
"layer[34]":
  pattern: faster
  params: {factor: 0.5}
layer1:
  fuse: true
"layer2.*":
  recompute: true
fc:
  freeze: true

# Written by `make traces`.
- {name: unet, family: cnn, parameter_count: 31037698, input: 3x256x256, batch: 16}
- {name: sd15-unet, family: transformer, parameter_count: 859520964, input: 4x64x64, batch: 8}
- name: whisper-small
  family: transformer
  parameter_count: 241734912
  input: seq:448
  batch: 2
  traits:
    shape: {layers: 12, hidden: 768, heads: 12, kv_heads: 12, vocab: 51865, tied: true}
    media: 80x3000
    masked_share: 0.5
- {name: alexnet, family: cnn, parameter_count: 61100840, input: 3x224x224, batch: 256}
- {name: convnext_tiny, family: cnn, parameter_count: 28589128, input: 3x224x224, batch: 128}
- {name: convnext_base, family: cnn, parameter_count: 88591464, input: 3x224x224, batch: 64}
- {name: densenet121, family: cnn, parameter_count: 7978856, input: 3x224x224, batch: 64}
- {name: densenet161, family: cnn, parameter_count: 28681000, input: 3x224x224, batch: 64}
- {name: densenet169, family: cnn, parameter_count: 14149480, input: 3x224x224, batch: 64}
- {name: densenet201, family: cnn, parameter_count: 20013928, input: 3x224x224, batch: 64}
- {name: efficientnet_b0, family: cnn, parameter_count: 5288548, input: 3x224x224, batch: 128}
- {name: mnasnet0_5, family: cnn, parameter_count: 2218512, input: 3x224x224, batch: 128}
- {name: mnasnet0_75, family: cnn, parameter_count: 3170208, input: 3x224x224, batch: 128}
- {name: mnasnet1_0, family: cnn, parameter_count: 4383312, input: 3x224x224, batch: 128}
- {name: mnasnet1_3, family: cnn, parameter_count: 6282256, input: 3x224x224, batch: 128}
- {name: mobilenet_v2, family: cnn, parameter_count: 3504872, input: 3x224x224, batch: 128}
- {name: mobilenet_v3_small, family: cnn, parameter_count: 2542856, input: 3x224x224, batch: 128}
- {name: mobilenet_v3_large, family: cnn, parameter_count: 5483032, input: 3x224x224, batch: 128}
- {name: resnet18, family: cnn, parameter_count: 11689512, input: 3x224x224, batch: 128}
- {name: resnet34, family: cnn, parameter_count: 21797672, input: 3x224x224, batch: 128}
- {name: resnet50, family: cnn, parameter_count: 25557032, input: 3x224x224, batch: 128}
- {name: resnet101, family: cnn, parameter_count: 44549160, input: 3x224x224, batch: 64}
- {name: resnet152, family: cnn, parameter_count: 60192808, input: 3x224x224, batch: 64}
- {name: resnext50_32x4d, family: cnn, parameter_count: 25028904, input: 3x224x224, batch: 64}
- {name: resnext101_32x8d, family: cnn, parameter_count: 88791336, input: 3x224x224, batch: 64}
- {name: shufflenet_v2_x0_5, family: cnn, parameter_count: 1366792, input: 3x224x224, batch: 128}
- {name: shufflenet_v2_x1_0, family: cnn, parameter_count: 2278604, input: 3x224x224, batch: 128}
- {name: shufflenet_v2_x1_5, family: cnn, parameter_count: 3503624, input: 3x224x224, batch: 128}
- {name: shufflenet_v2_x2_0, family: cnn, parameter_count: 7393996, input: 3x224x224, batch: 128}
- {name: squeezenet1_0, family: cnn, parameter_count: 1248424, input: 3x224x224, batch: 128}
- {name: squeezenet1_1, family: cnn, parameter_count: 1235496, input: 3x224x224, batch: 128}
- {name: vgg11, family: cnn, parameter_count: 132863336, input: 3x224x224, batch: 64}
- {name: vgg11_bn, family: cnn, parameter_count: 132868840, input: 3x224x224, batch: 64}
- {name: vgg13, family: cnn, parameter_count: 133047848, input: 3x224x224, batch: 64}
- {name: vgg13_bn, family: cnn, parameter_count: 133053736, input: 3x224x224, batch: 64}
- {name: vgg16, family: cnn, parameter_count: 138357544, input: 3x224x224, batch: 64}
- {name: vgg16_bn, family: cnn, parameter_count: 138365992, input: 3x224x224, batch: 64}
- {name: vgg19, family: cnn, parameter_count: 143667240, input: 3x224x224, batch: 64}
- {name: vgg19_bn, family: cnn, parameter_count: 143678248, input: 3x224x224, batch: 64}
- {name: wide_resnet50_2, family: cnn, parameter_count: 68883240, input: 3x224x224, batch: 64}
- {name: wide_resnet101_2, family: cnn, parameter_count: 126886696, input: 3x224x224, batch: 64}
- {name: swin_t, family: transformer, parameter_count: 28288354, input: 3x224x224, batch: 128}
- {name: vit_b_16, family: transformer, parameter_count: 86567656, input: 3x224x224, batch: 64}
- {name: vit_l_16, family: transformer, parameter_count: 304326632, input: 3x224x224, batch: 32}
- {name: resnet18-cifar, family: cnn, parameter_count: 11173962, input: 3x32x32, batch: 128}
- {name: bert-base, family: transformer, parameter_count: 108893186, input: 'seq:384', batch: 32}
- {name: bert-large, family: transformer, parameter_count: 334094338, input: 'seq:384', batch: 16}

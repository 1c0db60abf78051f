# How `make traces` builds each built-in trace. Nothing is downloaded.
#   model       as for `trace capture`; by default torchvision's model of that name
#   input       one sample; by default 3x224x224
#   batch       the default batch per GPU
#   options     arguments of the constructor, or settings of the configuration
#   small_stem  a ResNet for 32x32 images: a 3x3 first convolution with stride 1, and no first pooling
#   segments    its output scores classes for each pixel
#   repeats     one block of each kind is listed
#   language    it gets a language model's defaults

unet: {model: "tools/unet.py:UNet", input: 3x256x256, batch: 16, segments: true}
sd15-unet: # Stable Diffusion 1.5's, on the latents of 512x512 images
  model: '{"_class_name": "UNet2DConditionModel", "cross_attention_dim": 768}'
  input: 4x64x64
  batch: 8
whisper-small:
  model: transformers:whisper
  input: seq:448
  batch: 2
  repeats: true
  language: true
  options:
    d_model: 768
    encoder_layers: 12
    decoder_layers: 12
    encoder_attention_heads: 12
    decoder_attention_heads: 12
    encoder_ffn_dim: 3072
    decoder_ffn_dim: 3072
    architectures: [WhisperForConditionalGeneration]

alexnet: {batch: 256}
convnext_tiny: {batch: 128}
convnext_base: {batch: 64}
densenet121: {batch: 64}
densenet161: {batch: 64}
densenet169: {batch: 64}
densenet201: {batch: 64}
efficientnet_b0: {batch: 128}
mnasnet0_5: {batch: 128}
mnasnet0_75: {batch: 128}
mnasnet1_0: {batch: 128}
mnasnet1_3: {batch: 128}
mobilenet_v2: {batch: 128}
mobilenet_v3_small: {batch: 128}
mobilenet_v3_large: {batch: 128}
resnet18: {batch: 128}
resnet34: {batch: 128}
resnet50: {batch: 128}
resnet101: {batch: 64}
resnet152: {batch: 64}
resnext50_32x4d: {batch: 64}
resnext101_32x8d: {batch: 64}
shufflenet_v2_x0_5: {batch: 128}
shufflenet_v2_x1_0: {batch: 128}
shufflenet_v2_x1_5: {batch: 128}
shufflenet_v2_x2_0: {batch: 128}
squeezenet1_0: {batch: 128}
squeezenet1_1: {batch: 128}
vgg11: {batch: 64}
vgg11_bn: {batch: 64}
vgg13: {batch: 64}
vgg13_bn: {batch: 64}
vgg16: {batch: 64}
vgg16_bn: {batch: 64}
vgg19: {batch: 64}
vgg19_bn: {batch: 64}
wide_resnet50_2: {batch: 64}
wide_resnet101_2: {batch: 64}
swin_t: {batch: 128}
vit_b_16: {batch: 64}
vit_l_16: {batch: 32}
resnet18-cifar:
  {model: "torchvision:resnet18", input: 3x32x32, batch: 128, options: {num_classes: 10}, small_stem: true}

# Fine-tuning for SQuAD: the head scores the start and the end of a span.
bert-base:
  model: transformers:bert
  input: seq:384
  batch: 32
  options: {architectures: [BertForQuestionAnswering]}
bert-large:
  model: transformers:bert
  input: seq:384
  batch: 16
  options:
    architectures: [BertForQuestionAnswering]
    hidden_size: 1024
    intermediate_size: 4096
    num_hidden_layers: 24
    num_attention_heads: 16

"""What the benchmark calls its networks and its rows."""

TITLES = {
    "mobilenet_v2": "MobileNetV2",
    "mobilenet_v3_large": "MobileNetV3-Large",
    "efficientnet_b0": "EfficientNet-B0",
    "resnet18": "ResNet-18",
    "resnet50": "ResNet-50",
    "densenet121": "DenseNet-121",
    "inception_v3": "Inception v3",
    "resnet50_batch16": "ResNet-50, batch 16",
    "minilm": "MiniLM, 128 tokens",
    "vit_b_16": "ViT-B/16",
    "selfie_segmentation": "Selfie segmentation",
    "maxvit_t": "MaxViT-T",
    "deit_s": "DeiT-S",
    "levit": "LeViT-128",
    "swin_t": "Swin-T",
    "convnext_tiny": "ConvNeXt-T",
    "ghostnet": "GhostNet",
    "shufflenet_v2_x1_0": "ShuffleNetV2",
    "resnext50_32x4d": "ResNeXt-50",
    "ssdlite": "SSDlite",
    "deeplabv3": "DeepLabV3",
    "decoder": "Autoencoder's decoder",
    "wav2vec2": "wav2vec2, 30 s",
}
NETWORKS = tuple(TITLES)
CNNS = NETWORKS[:7]
SELFIE = "selfie_segmentation"
NEVER_TUNED = NETWORKS[NETWORKS.index(SELFIE) + 1 :]

ADRENO_DEFAULTS = "clmlc, Adreno defaults"
DEVICE_DEFAULTS = "clmlc, device defaults"
ADRENO_HALF = "clmlc, Adreno defaults, half"
DEVICE_HALF = "clmlc, device defaults, half"
TUNED = "clmlc, tuned"
NATIVE = "clmlc, tuned, C runtime"
CUDNN = "PyTorch + cuDNN"
CUDNN_HALF = "PyTorch + cuDNN, half"
HALVES = {ADRENO_HALF: ADRENO_DEFAULTS, DEVICE_HALF: DEVICE_DEFAULTS, CUDNN_HALF: CUDNN}
"""By each row in half, the same in float32."""
